"""Gymnasium's normalizing wrappers: saved statistics, and raw returns."""

import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import fit_small_run, mark_slow
from toy_cue_envs import CueEnv, OffsetCueEnv
from toy_envs import CounterEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import OptionError
from asyncrl.results.evaluation import evaluate
from asyncrl.spec import RAW_REWARD, allocate_arrays


def make_single_env(make_base=OffsetCueEnv):
    """CleanRL's stack of wrappers."""
    env = wrappers.NormalizeObservation(make_base())
    env = wrappers.TransformObservation(env, lambda x: x.clip(-10, 10), env.observation_space)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


def make_vector_of_wrapped_envs(num_envs, make_base=OffsetCueEnv):
    return SyncVectorEnv([partial(make_single_env, make_base)] * num_envs)


def make_wrapped_vector_env(num_envs, make_base=OffsetCueEnv):
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([make_base] * num_envs))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


FACTORIES = [make_single_env, make_vector_of_wrapped_envs, make_wrapped_vector_env]


def load_statistics():
    return RunDirectory("run").load().env_statistics


@pytest.mark.parametrize("make_env", FACTORIES)
def test_step_writes_normalized_and_raw_rewards(start_envs, make_env):
    envs, arrays = start_envs(partial(make_env, make_base=CounterEnv), env_count=3)
    for _ in range(3):
        envs.step(arrays, arrays)
        assert arrays[RAW_REWARD].tolist() == [1] * 3
        assert (arrays["reward"] != 1).all()


def test_raw_reward_is_summed_over_skipped_frames(start_envs):
    envs, arrays = start_envs(
        lambda: wrappers.MaxAndSkipObservation(wrappers.NormalizeReward(CounterEnv(9)), 4)
    )
    envs.step(arrays, arrays)
    assert arrays[RAW_REWARD].tolist() == [4, 4]


@pytest.mark.parametrize("make_env", FACTORIES)
def test_frozen_backend_keeps_given_statistics(make_env):
    env = resolve_env(partial(make_env, make_base=CounterEnv), {})
    statistics = {"obs_rms.0": {"mean": [4.0], "var": [4.0], "count": 1.0}}
    envs, arrays = (
        env.get_frozen_backend("gymnasium", statistics)(2),
        allocate_arrays(env.spec.fields, 2),
    )
    envs.reset(generate_seeds(0, 2), arrays)
    for step_count in 1, 2:
        envs.step(arrays, arrays)
        np.testing.assert_allclose(arrays["obs"], (step_count - 4) / 2)


def test_env_without_the_runs_observation_wrapper_is_rejected():
    fit_small_run(make_single_env, steps=32)
    with pytest.raises(OptionError, match="NormalizeObservation wrapper, which the env lacks"):
        asyncrl.load("run").restore_wrappers(CueEnv())


@pytest.mark.slow
@pytest.mark.parametrize("make_env", FACTORIES)
def test_training_and_evaluation_report_best_raw_return(make_env):
    run = asyncrl.fit(make_env, mode="serial", device="cpu", steps=30_000, run_dir="run")
    assert 0.9 < run.return_mean <= 1
    assert load_statistics()["obs_rms.0"]["mean"] == pytest.approx([100.5], abs=0.05)
    assert evaluate("run", env=make_env, episodes=9, greedy=True).returns == [1] * 9


@pytest.mark.slow
def test_loaded_agent_requires_and_restores_statistics():
    asyncrl.fit(make_single_env, mode="serial", device="cpu", steps=30_000, run_dir="run")
    agent, env = asyncrl.load("run"), make_single_env()
    with pytest.raises(ValueError, match="restore_wrappers"):
        agent.act(env.reset()[0])
    agent.restore_wrappers(env)
    for seed in range(10):
        assert agent.act(env.reset(seed=seed)[0], greedy=True) == env.unwrapped.cue


@pytest.mark.parametrize("mode", ["serial", mark_slow("async")])
def test_resume_continues_statistics(mode):
    fit_small_run(make_single_env, steps=1024, mode=mode)
    before = load_statistics()
    fit_small_run(make_single_env, steps=RunDirectory("run").load().steps + 32, mode=mode)
    for key in "obs_rms.0", "return_rms.0":
        assert load_statistics()[key]["count"] > before[key]["count"] > 100


@pytest.mark.parametrize(("mode", "fault"), [("serial", "raise"), mark_slow("sync", "kill")])
def test_restarted_envs_continue_statistics(mode, fault):
    class FailsOnceEnv(CounterEnv):
        """Observes 1000 until it fails, and 0 afterwards."""

        step_count = 0

        def reset(self, *, seed=None, options=None):
            return np.float32([0 if Path("failed").exists() else 1000]), {}

        def step(self, action):
            self.step_count += 1
            if self.step_count == 200 and not Path("failed").exists():
                Path("failed").touch()
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise RuntimeError("injected fault")
            return self.reset()[0], 0.0, False, False, {}

    run = fit_small_run(
        lambda: wrappers.NormalizeObservation(FailsOnceEnv()), steps=1600, mode=mode, workers=1
    )
    assert run.restarts == 1
    assert 300 < load_statistics()["obs_rms.0"]["mean"][0] < 700


@pytest.mark.slow
def test_wrappers_inside_async_vector_env_are_rejected():
    def make_env(num_envs):
        factories = [lambda: wrappers.NormalizeReward(CueEnv())] * num_envs
        return AsyncVectorEnv(factories, context="spawn")

    with pytest.raises(OptionError, match="NormalizeReward inside an AsyncVectorEnv"):
        resolve_env(make_env, {})
