"""Learned values are unbiased, cover the returns, and do not depend on the rewards' scale."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import create_test_trainer, mark_slow
from toy_envs import CounterEnv

import asyncrl
from asyncrl.models.muzero import MAX_VALUE, CategoricalSupport
from asyncrl.results.evaluation import evaluate
from asyncrl.utils.torch_private import tree_map

FAST_OPTIONS = {"replay_warmup": 0, "minibatch": 64, "replay_size": 20_000, "envs": 16, "lr": 0.01}
OBSERVATIONS = {"obs": torch.zeros(1, 1)}


class LotteryEnv(gymnasium.Env):
    """A positive action pays 5 with probability 0.05, which is 0.25 on average. Others pay 0.5."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        is_lottery = np.all(action > 0)
        reward = self.np_random.choice([0, 5], p=[0.95, 0.05]) if is_lottery else 0.5
        return np.float32([0]), float(reward), True, False, {}


class ScaledSignEnv(gymnasium.Env):
    """Shows 0 or 1 for two steps, and pays `scale` / 2 for each action with the matching sign."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, scale, continuous):
        self.scale = scale
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timestep, self.bit = 0, self.np_random.integers(2)
        return np.float32([self.bit]), {}

    def step(self, action):
        reward = self.scale / 2 * (np.all(action > 0) == self.bit)
        self.timestep, self.bit = self.timestep + 1, self.np_random.integers(2)
        return np.float32([self.bit]), float(reward), self.timestep == 2, False, {}


def train_learner(env, iteration_count, **options):
    with create_test_trainer(env, **FAST_OPTIONS | options) as (learner, sampler):
        for _ in range(iteration_count):
            learner.run_iteration(sampler)
    return learner


@pytest.mark.slow
def test_apex_with_default_options_avoids_lottery_after_short_run():
    asyncrl.fit(LotteryEnv, algo="apex", steps=4096, mode="serial", device="cpu", run_dir="run")
    assert evaluate("run", 200, env=LotteryEnv).return_mean == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["apex", "td3", "sac", "muzero"])
def test_prioritized_replay_learns_mean_of_rare_reward(algo):
    env = partial(LotteryEnv, continuous=algo in ("sac", "td3"))
    options = {"priority": 0.6, "minibatch": 256, "replay_ratio": 8, "lr": 0.005}
    options |= {"unroll": 1, "simulations": 2, "reanalysis": 0} if algo == "muzero" else {}
    algorithm = train_learner(env, 100, algo=algo, **options).algorithm
    model = algorithm.actor.model
    if algo == "apex":
        value = model(OBSERVATIONS)[0, 0, 1]
    elif algo == "muzero":
        states = model.encode_observation(OBSERVATIONS)
        value = model.recurrent_inference(states, torch.tensor([1])).rewards
    else:
        value = algorithm.critics.first(OBSERVATIONS, torch.tensor([[0.7]]))
    assert value.item() * algorithm.reward_scale.value == pytest.approx(0.25, abs=0.1)


def test_muzero_support_preserves_mean_of_skewed_targets():
    support, logits = CategoricalSupport(is_unbiased=True), torch.zeros(61, requires_grad=True)
    targets = support.squash(torch.tensor([0.0] * 8 + [-3, 1500]))
    support.compute_loss(logits.expand(10, -1), targets).mean().backward()
    optimal_probabilities = (logits.softmax(0) - logits.grad).detach().clamp(min=1e-20)
    assert support.decode_values(optimal_probabilities.log()).item() == pytest.approx(149.7, 1e-4)


@pytest.mark.parametrize("scale", [2**-20, mark_slow(2**20)])
@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("apex", {}), ("apex", {"atoms": 11}), ("sac", {}), ("td3", {}), ("muzero", {}),
        ("es", {}), ("cmaes", {}),
    ],
)  # fmt: skip
def test_weights_do_not_depend_on_reward_scale(algo, options, scale):
    """Multiplying by a power of two is exact, so even the rounding is the same."""
    envs = [partial(ScaledSignEnv, s, continuous=algo in ("sac", "td3")) for s in (1, scale)]
    learners = [train_learner(env, 3, algo=algo, replay_ratio=2, **options) for env in envs]
    expected, actual = (learner.state_dict()["model"] for learner in learners)
    assert learners[0].algorithm.version >= 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if "value" in learners[0].metrics:
        assert learners[1].metrics["value"] == pytest.approx(scale * learners[0].metrics["value"])


@pytest.mark.slow
@pytest.mark.parametrize("value_range", [0, 2])
def test_c51_learns_values_beyond_value_range(value_range):
    options = {"atoms": 51, "value_range": value_range, "gamma": 1, "target_period": 5}
    env = partial(CounterEnv, 12, terminate=True)
    algorithm = train_learner(env, 30, algo="apex", replay_ratio=8, **options).algorithm
    q_values = algorithm.actor.model.compute_q_values(algorithm.actor.model(OBSERVATIONS))
    assert q_values.max().item() * algorithm.reward_scale.value == pytest.approx(12, rel=0.1)


def test_c51_support_is_value_range_while_returns_fit():
    env, options = partial(CounterEnv, 3, terminate=True), {"atoms": 51, "value_range": 10}
    algorithm = train_learner(env, 2, algo="apex", replay_warmup=10**9, **options).algorithm
    assert algorithm.actor.model.support[-1] * algorithm.reward_scale.value == 10


def test_muzero_support_covers_returns_of_long_horizon():
    options = {"gamma": 0.9999, "replay_warmup": 10**9, "simulations": 2}
    algorithm = train_learner(partial(CounterEnv, 5), 1, algo="muzero", **options).algorithm
    assert MAX_VALUE * algorithm.reward_scale.value == pytest.approx(10_000)


@pytest.mark.parametrize("terminate", [False, True])
def test_sac_n_step_target_has_entropy_bonus_of_every_later_step(terminate, monkeypatch):
    class ContinuousCounterEnv(CounterEnv):
        action_space = spaces.Box(-1, 1, (1,))

    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    options = {"gamma": 0.5, "n_step": 3, "lr": 0, "replay_ratio": 32, "envs": 4, "rollout": 16}
    env = partial(ContinuousCounterEnv, 4, terminate=terminate)
    with create_test_trainer(env, algo="sac", **FAST_OPTIONS | options) as (learner, sampler):
        algorithm = learner.algorithm
        critics = algorithm.critics, algorithm.target_critics.model
        for head in [critic.head for twin in critics for critic in (twin.first, twin.second)]:
            head.weight.data.zero_()  # every Q-value is 0, so the error is the target
        algorithm.actor.model.head.weight.data.zero_()
        learner.run_iteration(sampler)
        # The entropy changes after the first steps were collected, and the targets must follow.
        algorithm.actor.model.head.bias.data[1] = 1.0
        learner.run_iteration(sampler)
    _, arrays = algorithm.sample_batch(1)
    batch = tree_map(torch.from_numpy, arrays)
    bonus = 0.2 * (1 + math.log(2 * math.pi) / 2)  # temperature x -log_prob, with log_std 1
    final_bonus = 0 if terminate else bonus
    expected = torch.tensor([
        1 + (1 + bonus) / 2 + (1 + bonus) / 4 + bonus / 8,
        1 + (1 + bonus) / 2 + (1 + bonus) / 4 + final_bonus / 8,
        1 + (1 + bonus) / 2 + final_bonus / 4,
        1 + final_bonus / 2,
    ])  # fmt: skip
    timesteps = batch.steps["obs"][:, 0].long()
    assert set(timesteps.tolist()) == {0, 1, 2, 3}
    torch.testing.assert_close(algorithm.learn(batch)["error"], expected[timesteps])
