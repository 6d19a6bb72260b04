"""The reported mean return does not depend on how episode lengths and returns correlate."""

import gymnasium
import numpy as np
import pytest
from helpers import EVERY_BATCH, fit_small_run, mark_slow, read_metrics
from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.learner.episode_stats import EpisodeStats, ReturnAccumulator, StartTracker
from asyncrl.protocols import EpisodeUpdate
from asyncrl.runner import runner
from asyncrl.spec import SKIPPED, TERMINATED


class StatsDriver:
    """Passes [T + 1, envs] rewards and done flags to `stats`, as the learner does."""

    def __init__(self, env_count, stats=None, steps=0):
        self.stats, self.env_count, self.steps = stats or EpisodeStats(), env_count, steps
        self.returns, self.starts = ReturnAccumulator(env_count), StartTracker(env_count)

    def add_chunk(self, rewards, done_flags):
        returns = self.returns.update(slice(None), rewards, done_flags)
        starts = self.starts.update(slice(None), done_flags, self.steps)
        self.steps += returns.size
        arrays = returns, starts, done_flags[1:], self.starts.current_starts
        self.stats.add_episodes(EpisodeUpdate(*arrays, self.steps, self.env_count))

    def run_episodes(self, lengths, returns, timestep_count, rollout=32):
        """Env i runs the episodes in column i of the [N, envs] arrays. Return each chunk's mean."""
        rewards = np.zeros((timestep_count + 1, self.env_count))
        done_flags = np.zeros(rewards.shape, np.uint8)
        ends = lengths.cumsum(0)
        rows, envs = np.nonzero(ends <= timestep_count)
        rewards[ends[rows, envs], envs] = returns[rows, envs]
        done_flags[0] = done_flags[ends[rows, envs], envs] = TERMINATED
        means = []
        for start in range(0, timestep_count, rollout):
            self.add_chunk(*(array[start : start + rollout + 1] for array in (rewards, done_flags)))
            means.append(self.stats.return_mean)
        return means


@pytest.mark.parametrize("rollout", [1, 4, 20])
def test_returns_equal_stepwise_sums_for_any_chunk_length(rollout):
    rng = np.random.default_rng(0)
    rewards, dones = rng.normal(size=(61, 5)).astype("float32"), rng.random((61, 5)) < 0.2
    dones[-1], running_returns, expected = True, np.zeros(5), []
    for reward, done in zip(rewards[1:], dones[1:], strict=True):
        running_returns += reward
        expected += running_returns[done].tolist()
        running_returns[done] = 0
    driver = StatsDriver(5)
    for start in range(0, 60, rollout):
        timesteps = slice(start, start + rollout + 1)
        driver.add_chunk(rewards[timesteps], TERMINATED * dones[timesteps])
    assert driver.stats.count == len(expected)
    assert sorted(driver.stats.recent_returns) == pytest.approx(sorted(expected), abs=1e-5)


def test_restarted_env_inherits_no_return_and_skipped_step_is_no_episode():
    driver = StatsDriver(1)
    for flags in [TERMINATED, 0, 0], [TERMINATED, TERMINATED, TERMINATED | SKIPPED]:
        driver.add_chunk(np.ones((3, 1)), np.c_[flags])
    assert driver.stats.recent_returns == [1]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    env_count=st.sampled_from([1, 3, 32, 128, 1024]),
    mixture=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 20)), min_size=2, max_size=4),
    rollout=st.sampled_from([8, 32, 128]),
)
@example(env_count=128, mixture=[(5, 1), (500, 1)], rollout=32)
@example(env_count=1024, mixture=[(2, 20), (1500, 2)], rollout=32)
@example(env_count=1024, mixture=[(2, 97), (1500, 3)], rollout=32)
def test_every_full_window_estimates_true_mean_across_resume(env_count, mixture, rollout):
    """`mixture` has episode lengths and their weights. Only the shortest length pays."""
    lengths, weights = np.array(mixture).T
    probabilities, rng = weights / weights.sum(), np.random.default_rng(0)
    expected = probabilities[lengths == lengths.min()].sum()
    episodes_per_env = max(400 / env_count, 2 * lengths.max() / (probabilities @ lengths))
    timestep_count = int(episodes_per_env * (probabilities @ lengths)) + lengths.max()
    driver, means = StatsDriver(env_count), []
    for _ in range(2):
        shape = 3 * int(episodes_per_env) + 50, env_count
        sampled = rng.choice(lengths, shape, p=probabilities)
        sampled[-1] = timestep_count
        means += driver.run_episodes(sampled, sampled == lengths.min(), timestep_count, rollout)
        driver = StatsDriver(
            env_count, EpisodeStats.from_state(driver.stats.state_dict()), driver.steps
        )
    means = [mean for mean in means if mean is not None]
    full_means = np.array(means if env_count >= 100 else means[len(means) // 4 :])
    standard_error = (expected * (1 - expected) / 100) ** 0.5
    assert abs(full_means - expected).max() <= 4 * standard_error + 0.011
    assert abs(full_means.mean() - expected) <= 2 * standard_error + 0.011


def test_single_env_reports_its_last_100_episodes():
    returns = np.c_[np.arange(300.0)]
    means = StatsDriver(1).run_episodes(np.full((300, 1), 8), returns, 2400, rollout=8)
    assert means[-1] == returns[-100:].mean()


def test_endless_episode_delays_later_ones_by_1000_steps_at_most():
    lengths, returns = np.full((200, 32), 10), np.tile(np.c_[np.arange(200.0)], 32)
    lengths[1, 0] = 10**6
    means = StatsDriver(32).run_episodes(lengths, returns, 2000, rollout=10)
    assert (means[50], means[-1]) == (0, 197.5)


def test_rare_long_episodes_count_when_they_end():
    lengths = np.random.default_rng(0).choice([20, 3000], (2000, 32), p=[0.98, 0.02])
    means = StatsDriver(32).run_episodes(lengths, lengths == 3000, 100_000)
    assert np.mean(means[200:]) == pytest.approx(0.02, abs=0.005)


def test_excluded_episodes_are_counted_but_not_reported():
    driver = StatsDriver(1)
    driver.stats.exclude_episodes_before(1)
    driver.run_episodes(np.c_[[4, 4]], np.c_[[1, 2]], 8)
    assert (driver.stats.count, driver.stats.recent_returns) == (2, [2])


class QuickWinEnv(gymnasium.Env):
    """Whatever the actions, half of the episodes pay 10 in 2 steps, and half pay 0 in 60."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.length = self.np_random.choice([2, 60])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.remaining_steps -= 1
        done = self.remaining_steps == 0
        return np.zeros(1, np.float32), 10.0 * (done and self.length == 2), done, False, {}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policies": 2, "envs": 256, "generation_steps": 500},
        mark_slow({"mode": "sync", "workers": 2}),
        mark_slow({"mode": "async"}),
    ],
    ids=["serial", "population", "sync", "async"],
)
def test_target_above_true_mean_is_not_reached(options, monkeypatch):
    monkeypatch.setattr(runner, "_LOG_INTERVAL_SECONDS", 0)
    options = {"envs": 128, "target_return": 9} | options
    steps = 100 * options["envs"]
    assert fit_small_run(QuickWinEnv, steps=steps, **options).stopped_by == "steps"
    assert asyncrl.fit(QuickWinEnv, run_dir="run", steps=2 * steps).stopped_by == "steps"
    means = [r["return_mean"] for r in read_metrics("run") if r["return_mean"] is not None]
    assert 3.5 < min(means) <= max(means) < 6.5


@pytest.mark.slow
def test_random_policy_reports_its_minigrid_return():
    options = {"envs": 1024, "lr": 0, "rollout": 16} | EVERY_BATCH
    fit_small_run("MiniGrid-Empty-5x5-v0", steps=130_000, **options)
    asyncrl.fit(run_dir="run", steps=260_000)
    means = [r["return_mean"] for r in read_metrics("run") if r["return_mean"] is not None]
    assert means == pytest.approx([0.2] * max(len(means), 5), abs=0.07)
