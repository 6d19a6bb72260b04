from functools import partial

import pytest
from helpers import create_test_trainer
from toy_envs import CounterEnv, NoiseEnv

import asyncrl
from asyncrl.learner import evolution


@pytest.mark.parametrize(("length", "expected"), [(12, [2, 5, 8]), (100, [13, 25, 38])])
def test_fitness_counts_only_episodes_mostly_from_current_generation(length, expected):
    """`expected` is the chunk count at the end of each generation."""
    with create_test_trainer(partial(CounterEnv, length), algo="es") as (learner, sampler):
        versions = []
        for _ in range(expected[-1]):
            learner.run_iteration(sampler)
            versions.append(learner.algorithm.version)
    assert [versions.index(generation) + 1 for generation in (1, 2, 3)] == expected


def test_episode_above_step_limit_raises_run_error(monkeypatch):
    monkeypatch.setattr(evolution, "_MAX_EPISODE_STEPS", 50)
    with pytest.raises(asyncrl.RunError, match="give the env a time limit"):
        asyncrl.fit(partial(NoiseEnv, length=10**9), algo="es", mode="serial", device="cpu", envs=2)
