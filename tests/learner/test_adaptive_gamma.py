from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import fit_small_run, load_learner_state, read_metrics

import asyncrl


class FixedLengthEnv(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, length, terminate=False):
        self.length, self.terminate = length, terminate

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        done = self.step_count == self.length
        return np.zeros(1, np.float32), 1.0, done and self.terminate, done, {}


class CoverageEnv(gymnasium.Env):
    """Three damped particles must cover three landmarks. It truncates without a declared limit."""

    observation_space = spaces.Box(-np.inf, np.inf, (15, 2))
    action_space = spaces.MultiDiscrete([5] * 3)
    accelerations = 0.5 * np.array([0, 1, -1, 1j, -1j])

    def get_observation(self):
        self.offsets = np.subtract.outer(self.landmarks, self.particles)
        points = np.concatenate([self.particles, self.velocities, self.offsets.ravel()])
        return points.view(float).reshape(15, 2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.particles, self.landmarks = self.np_random.uniform(-1, 1, (2, 6)).view(complex)
        self.velocities, self.remaining_steps = np.zeros(3, complex), 25
        return self.get_observation(), {}

    def step(self, action):
        self.velocities = 0.75 * self.velocities + self.accelerations[action]
        self.particles += self.velocities / 10
        self.remaining_steps -= 1
        observation = self.get_observation()
        return observation, -abs(self.offsets).min(1).sum(), False, not self.remaining_steps, {}


def get_lowered_gamma(length, terminate=False, steps=400, **options):
    env = partial(FixedLengthEnv, length, terminate)
    fit_small_run(env, envs=2, rollout=100, steps=steps, **options)
    return read_metrics("run")[-1].get("gamma")


@pytest.mark.parametrize("algo", ["appo", "impala"])
@pytest.mark.parametrize(("length", "expected"), [(2, 0.9), (25, 0.92), (50, 0.96), (200, None)])
def test_gamma_follows_truncation_interval(algo, length, expected):
    assert get_lowered_gamma(length, algo=algo) == expected


@pytest.mark.parametrize("options", [{"terminate": True}, {"gamma": 0.99}, {"adapt_gamma": False}])
def test_gamma_is_kept(options):
    assert get_lowered_gamma(25, **options) is None


def test_resume_continues_counts_until_gamma_is_set():
    assert get_lowered_gamma(25) == get_lowered_gamma(25, steps=800) == 0.92
    assert load_learner_state()["adaptive_gamma"] == {"step_count": 800, "truncation_count": 32}
    assert get_lowered_gamma(25, steps=1200, gamma=0.99) is None


@pytest.mark.slow
def test_defaults_learn_task_with_short_time_limit():
    assert asyncrl.fit(CoverageEnv, steps=400_000, mode="serial", device="cpu").return_mean > -17
