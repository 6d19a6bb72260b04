"""Evaluation results: unbiased statistics, independence of the process count, and truncation."""

import os
import time
from dataclasses import replace
from functools import partial
from itertools import cycle
from multiprocessing import resource_tracker
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from toy_envs import CounterEnv, NoiseEnv
from toy_runs import train_run

import asyncrl
from asyncrl.envs.factory import resolve_env
from asyncrl.evaluation import evaluator
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.evaluator import compute_ci_half_width, evaluate_checkpoint
from asyncrl.parallel import pool
from asyncrl.results.evaluation import evaluate
from asyncrl.spec import SKIPPED, TERMINATED


def test_evaluate_weights_short_and_long_episodes_equally():
    lengths = cycle([1, 100])
    result = evaluate(train_run(CounterEnv), 10, env=lambda: CounterEnv(next(lengths)), workers=1)
    assert (result.episodes, result.return_mean, result.length_mean) == (10, 50.5, 50.5)
    assert result.return_ci95 == pytest.approx((50.5 - 37.326, 50.5 + 37.326), abs=1e-3)


@pytest.mark.parametrize(
    ("sample_count", "critical_t"), [(2, 12.7062), (5, 2.7764), (100, 1.9842), (10**5, 1.96)]
)
def test_ci_half_width_matches_student_t_table(sample_count, critical_t):
    values = np.arange(sample_count)
    expected = critical_t * values.std(ddof=1) / sample_count**0.5
    assert compute_ci_half_width(values) == pytest.approx(expected, rel=1e-3)


def test_evaluate_result_is_independent_of_process_count(monkeypatch):
    monkeypatch.setattr(pool, "SPAWN_DELAY_SECONDS", 0)
    parent_pid = os.getpid()

    def create_env_class(waits_for_worker):
        class ActionRewardEnv(NoiseEnv):
            def step(self, action):
                if os.getpid() != parent_pid:
                    Path("worker-stepped").touch()
                while waits_for_worker and not Path("worker-stepped").exists():
                    time.sleep(0.01)
                observation, reward, *rest = super().step(action)
                return observation, reward + action, *rest

        return ActionRewardEnv

    train_run(NoiseEnv, core="lstm")
    reference = evaluate("run", 30, env=create_env_class(False), workers=1)
    assert len(set(reference.returns)) == 30
    resource_tracker.ensure_running()  # multiprocessing keeps it alive after its children exit
    initial_children = psutil.Process().children()
    assert evaluate("run", 30, env=create_env_class(True), workers=2) == reference
    assert psutil.Process().children() == initial_children
    reseeded = evaluate("run", 30, env=create_env_class(False), workers=1, seed=1)
    assert not set(reseeded.returns) & set(reference.returns)


def test_evaluate_rejects_infinite_episode_unless_max_steps_is_set(monkeypatch, caplog):
    monkeypatch.setattr(evaluator, "MAX_EPISODE_STEPS", 500)
    monkeypatch.setattr(evaluator, "_PROGRESS_INTERVAL_SECONDS", 0.001)
    make_infinite_env = partial(CounterEnv, 10**9)
    with pytest.raises(asyncrl.RunError, match="did not end in 500 steps; set --max-steps"):
        evaluate(train_run(CounterEnv), 4, env=make_infinite_env, workers=1)
    assert "Finished 0 of 4 episodes so far; --max-steps" in caplog.text
    result = evaluate("run", 4, env=make_infinite_env, max_steps=7)
    assert (result.returns, result.episodes_cut) == ([7] * 4, 4)
    assert evaluate("run", 4, env=CounterEnv, max_steps=3).episodes_cut == 0


def test_evaluate_checkpoint_ignores_reward_and_done_flags_of_skipped_step():
    env = resolve_env(CounterEnv, {})

    def make_envs(env_count):
        envs = env.backends["gymnasium"](env_count)
        original_step = envs.step

        def skip_first_step(_, out):
            out["done_flags"][:], out["reward"][:] = TERMINATED | SKIPPED, 50
            envs.step = original_step

        envs.step = skip_first_step
        return envs

    checkpoint = load_checkpoint(train_run(CounterEnv), "latest")
    result = evaluate_checkpoint(checkpoint, replace(env, backends={"gymnasium": make_envs}), 4)
    assert (result.returns, result.length_mean) == ([3] * 4, 3)


@pytest.mark.parametrize(("episode_count", "env_multiple"), [(1, 8), (20, 8), (100, 3), (5000, 1)])
def test_seed_batch_sizes_are_divisible_by_env_multiple(episode_count, env_multiple):
    batches = evaluator._generate_seed_batches(0, episode_count, "gymnasium", env_multiple)
    assert all(len(batch) and len(batch) % env_multiple == 0 for batch in batches)
    assert episode_count <= len(set(np.concatenate(batches))) < episode_count + env_multiple


def test_evaluate_accepts_fixed_size_vector_env_except_for_video():
    def make_envs():
        return gymnasium.vector.SyncVectorEnv([CounterEnv] * 4)

    assert evaluate(train_run(make_envs), 5, env=make_envs).returns == [3] * 5
    with pytest.raises(asyncrl.OptionError, match="it is a vector env"):
        evaluate("run", env=make_envs, video="a.gif")


def test_run_with_one_env_is_evaluated_on_one_instance():
    events = []

    class ExclusiveEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            events.append("open")

        def close(self):
            events.append("close")

    checkpoint = load_checkpoint(train_run(CounterEnv, envs=1), "latest")
    env = resolve_env(ExclusiveEnv, {})
    events.clear()
    assert evaluate_checkpoint(checkpoint, env, 9, process_count=2).returns == [3] * 9
    assert events == ["open", "close"]


def test_evaluate_supports_every_backend(device):
    train_run("MiniGrid-Empty-5x5-v0", env_kwargs={"max_steps": 5}, backend="gymnasium")
    for backend in ["cuda"] if device == "cuda" else ["native", "gymnasium"]:
        result = evaluate("run", 3, backend=backend)
        assert (result.backend, result.length_mean) == (backend, 5)
