"""Back-pressure, policy lag and deadlocks between the sampler's processes."""

import time
from dataclasses import replace

import pytest
from helpers import create_test_trainer, list_workers
from toy_envs import CounterEnv, NoiseEnv, is_first_call

from asyncrl.runner import resolve_config
from asyncrl.runner.topology import resolve_topology
from asyncrl.sampler import parallel_sampler


def test_slow_learner_blocks_sampler_and_bounds_policy_lag(device):
    options = {"mode": "async", "workers": 2, "minibatch": 16, "device": device}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        lags = []
        for _ in range(12):
            time.sleep(0.1)
            learner.run_iteration(sampler)
            lags.append(learner.policy_lag)
        assert 0 < max(lags) <= 4  # two batches of two updates


def test_sync_mode_is_on_policy(device, monkeypatch):
    def resolve_gpu_topology(config, *arguments):
        return resolve_topology(replace(config, device="cuda"), *arguments)

    monkeypatch.setattr(resolve_config, "resolve_topology", resolve_gpu_topology)
    options = {"mode": "sync", "workers": 2, "minibatch": 32, "device": device}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        assert isinstance(sampler, parallel_sampler.ParallelSampler)
        for _ in range(10):
            learner.run_iteration(sampler)
            assert learner.policy_lag == 0
            assert learner.metrics["kl"] < 1e-8


@pytest.mark.slow
def test_more_groups_than_pipe_capacity_do_not_deadlock():
    with create_test_trainer(CounterEnv, mode="async", envs=307, rollout=2) as (learner, sampler):
        for _ in range(4):
            learner.run_iteration(sampler)
            time.sleep(0.2)
        assert learner.steps == 4 * 307 * 2


@pytest.mark.slow
def test_hung_rollout_worker_does_not_block_the_others():
    class HangOnceEnv(CounterEnv):
        def step(self, action):
            return time.sleep(600) if is_first_call() else super().step(action)

    with create_test_trainer(HangOnceEnv, mode="async", workers=2) as (_, sampler):
        group_starts = set()
        for _ in range(40):
            chunk = sampler.acquire_chunk()
            group_starts.add(chunk.env_slice.start)
            chunk.release()
        assert len(group_starts) == 2  # the other worker's groups


@pytest.mark.slow
def test_all_workers_restart_if_inference_worker_is_deadlocked(monkeypatch):
    monkeypatch.setattr(parallel_sampler, "_DEADLOCK_TIMEOUT_SECONDS", 0.5)
    with create_test_trainer(CounterEnv, mode="async") as (learner, sampler):
        learner.run_iteration(sampler)
        inference_worker, rollout_worker = list_workers()
        inference_worker.suspend()  # as if the rollout worker died holding the queue's lock
        rollout_worker.kill()
        for _ in range(20):
            learner.run_iteration(sampler)
        assert not inference_worker.is_running()
        assert len(list_workers()) == 2
