"""Learning does not depend on the units of rewards and observations."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import fit_small_run, load_learner_state, mark_slow

import asyncrl
from asyncrl.artifacts.checkpoint import restore_actor
from asyncrl.artifacts.run_directory import RunDirectory


class ScaledBitEnv(gymnasium.Env):
    """Pays `reward` for each of 3 actions that equals the observed bit, after `delay` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0, scale=1.0, offset=0.0, dtype="float32", delay=0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)
        self.reward, self.scale, self.offset, self.delay = reward, scale, offset, delay

    def sample_observation(self):
        self.bit = int(self.np_random.integers(2))
        return np.array([self.offset + self.scale * self.bit, 5], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count, self.delay = self.step_count + 1, self.delay - 1
        reward = self.reward * (action == self.bit and self.delay < 0)
        return self.sample_observation(), reward, self.step_count == 3, False, {}


def measure_accuracy(env_kwargs, steps=12_000, **options):
    options = {"mode": "serial", "device": "cpu", "steps": steps} | options
    run = asyncrl.fit(partial(ScaledBitEnv, **env_kwargs), **options)
    return run.return_mean / (3 * env_kwargs.get("reward", 1))


@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"reward": 1e-6},
        {"scale": 1e-7},
        {"offset": 1.7e9, "dtype": "float64"},
        mark_slow({"reward": 1e-15, "scale": 1e-20}),
        mark_slow({"reward": 1e12, "scale": 1e20}),
        mark_slow({"reward": 1e-6, "delay": 70}),
        mark_slow({"offset": 1e6}),
        mark_slow({"offset": 1, "scale": 1e-10, "dtype": "float64"}),
    ],
    ids=str,
)
def test_default_algorithm_learns_at_any_scale(env_kwargs):
    assert measure_accuracy(env_kwargs) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"algo": "impala"}, {"algo": "a2c"}, {"mode": "async"}, {"learners": 2, "mode": "sync"}],
    ids=str,
)
def test_other_learners_learn_from_small_values(options):
    env_kwargs = {"reward": 1e-6, "scale": 1e-7, "offset": 100, "dtype": "float64"}
    assert measure_accuracy(env_kwargs, steps=30_000, **options) > 0.9


def test_resume_keeps_reward_scale_of_first_nonzero_rewards():
    env = partial(ScaledBitEnv, reward=2**-20, delay=20)
    fit_small_run(env, envs=4, rollout=4, steps=16)
    assert load_learner_state()["model"]["reward_scaler.scale"] == 1
    for steps in 160, 176:  # the last session has no nonzero reward
        fit_small_run(env, envs=4, rollout=4, steps=steps)
        assert load_learner_state()["model"]["reward_scaler.scale"] == 2**20


def test_previous_reward_input_is_scaled():
    fit_small_run(partial(ScaledBitEnv, reward=1e-9), previous_reward=True, core="none", steps=64)
    model = restore_actor(RunDirectory("run").load()).model
    step = {"obs": torch.zeros(2, 2), "reward": torch.tensor([0, 1e-9]), "state": torch.zeros(2, 0)}
    _, values, _ = model(step | {"done_flags": torch.zeros(2, dtype=torch.uint8)})
    assert (values[1] - values[0]).item() == pytest.approx(model.head.weight[-1, -1].item(), 1e-3)


def test_rewards_are_not_scaled_without_return_normalization():
    """Later rewards of ordinary size would otherwise be value targets of 1e9."""
    fit_small_run(partial(ScaledBitEnv, reward=1e-9), normalize_returns=False, steps=64)
    assert load_learner_state()["model"]["reward_scaler.scale"] == 1
