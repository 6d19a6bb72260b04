"""Envs that draw from the global generators."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import fit_small_run, mark_slow
from toy_cue_envs import GlobalNoiseEnv

from asyncrl.envs.factory import resolve_env
from asyncrl.results.evaluation import evaluate
from asyncrl.sampler.rollout_worker import EnvGroup
from asyncrl.spec import allocate_arrays
from asyncrl.utils.global_random import preserve_global_generators, seed_global_generators

LIBRARIES = ["numpy", "random", "torch"]


def draw_numbers():
    return random.random(), np.random.random(), torch.rand(()).item()


@pytest.mark.parametrize(
    ("library", "mode"),
    [
        *((library, "serial") for library in LIBRARIES),
        mark_slow("numpy", "sync"),
        mark_slow("torch", "sync"),
    ],
)
def test_equal_seeds_give_equal_training_and_evaluation(library, mode):
    def make_env():
        return GlobalNoiseEnv(torch and library)  # unpickling this imports torch in a worker

    def train_and_evaluate(run_directory):
        draw_numbers()  # the caller's state must not matter
        options = {"workers": 2} if mode == "sync" else {}
        run = fit_small_run(make_env, steps=256, mode=mode, run_dir=run_directory, **options)
        result = evaluate(run_directory, env=make_env, episodes=4, workers=1)
        return run.return_mean, result.returns

    first = train_and_evaluate("first")
    assert first == train_and_evaluate("second")
    assert len(set(first[1])) == 4


@pytest.mark.parametrize("library", LIBRARIES)
def test_env_groups_with_different_seeds_draw_different_streams(library):
    env = resolve_env(partial(GlobalNoiseEnv, library), {})

    def draw_reward(seed):
        arrays = allocate_arrays(env.spec.fields, 1)
        with preserve_global_generators():
            EnvGroup(env.backends["gymnasium"], np.uint64([seed]), arrays, seeds_torch=True).step()
        return arrays["reward"].item()

    assert draw_reward(10) == draw_reward(10) != draw_reward(20)


@pytest.mark.parametrize("library", LIBRARIES)
def test_fit_and_evaluate_restore_callers_generators(library):
    def make_env():
        return GlobalNoiseEnv(library)

    seed_global_generators(5, include_torch=True)
    with preserve_global_generators():
        expected = draw_numbers()
    fit_small_run(make_env, steps=32)
    evaluate("run", env=make_env, episodes=2, workers=1)
    assert draw_numbers() == expected
