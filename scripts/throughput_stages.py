"""Measures one configuration at up to three stages: simulation, inference and training.

    python scripts/throughput_stages.py SECONDS STAGE[,STAGE...] [the flags of asyncrl.train]

Prints one JSON object with the resolved options and each stage's steps per second.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle
from threading import Barrier
from typing import Any

import numpy as np
import torch

from asyncrl.cli import handle_command_errors
from asyncrl.envs.factory import resolve_env_from_options
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import RunError
from asyncrl.options import validate_options
from asyncrl.parallel.heartbeat import WorkerFailure
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.factory import create_trainer
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.runner.topology import Topology
from asyncrl.sampler.rollout_worker import EnvGroup
from asyncrl.spec import Leaf, allocate_arrays
from asyncrl.train import parse_arguments
from asyncrl.utils.hardware import get_allowed_core_count
from asyncrl.utils.tensors import allocate_tensors, as_tensors, synchronize_device


def measure_rate(run_steps: Callable[[], int], seconds: float, barrier: Barrier | None) -> float:
    """Return steps/s, after a warm-up that captures CUDA graphs. `run_steps` returns its count."""
    for _ in range(4):
        run_steps()
    if barrier:
        barrier.wait()
    for duration in seconds / 2, seconds:
        step_count, start = 0, time.perf_counter()
        while time.perf_counter() - start < duration:
            step_count += run_steps()
    return step_count / (time.perf_counter() - start)


def measure_simulation(job: TrainingJob, seconds: float, barrier: Barrier | None = None) -> float:
    """Step all envs as one group, with random actions."""
    env_count, spec = job.config.envs, job.spec
    device = torch.device("cuda" if job.config.backend == "cuda" else "cpu")
    step_buffer = allocate_arrays(spec.fields, env_count)
    if device.type == "cuda":
        step_buffer = allocate_tensors(spec.fields, env_count, device)
    step_tensors = as_tensors(step_buffer)
    samples = [
        (step_tensors[name], torch.as_tensor(sample_actions(leaf, env_count), device=device))
        for _ in range(97)
        for name, leaf in spec.actions.items()
    ]
    sample_iterator = cycle(samples)

    def step_envs() -> int:
        for _ in spec.actions:
            destination, actions = next(sample_iterator)
            destination.copy_(actions)
        envs.step()
        synchronize_device(device)
        return env_count

    with closing(EnvGroup(job.make_envs, job.get_env_seeds(), step_buffer)) as envs:
        return measure_rate(step_envs, seconds, barrier)


def sample_actions(leaf: Leaf, env_count: int) -> np.ndarray:
    shape, rng = (env_count, *leaf.shape), np.random.default_rng()
    if leaf.kind == "categories":
        return rng.integers(np.reshape(leaf.counts, leaf.shape), size=shape)
    return rng.uniform(-1, 1, shape)


def measure_inference(job: TrainingJob, seconds: float, barrier: Barrier | None = None) -> float:
    def discard_batch() -> int:
        step_count = 0
        while step_count < job.config.batch_size:
            chunk = trainer.sampler.acquire_chunk()
            step_count += chunk.row_indices[1:].numel()
            chunk.release()
        return step_count

    with start_trainer(job) as trainer:
        return measure_rate(discard_batch, seconds, barrier)


def measure_training(job: TrainingJob, seconds: float) -> float:
    def train_interval() -> int:
        first_step = trainer.get_progress().steps
        trainer.train_for(seconds / 4)
        return trainer.get_progress().steps - first_step

    with start_trainer(job) as trainer:
        return measure_rate(train_interval, seconds, None)


def start_trainer(job: TrainingJob) -> AbstractContextManager[Any]:
    def raise_on_failure(message: object) -> None:
        if isinstance(message, WorkerFailure):  # a restart would invalidate the measurement
            raise RunError(f"{message.name} {message.cause}")

    supervisor = Supervisor(raise_on_failure, job.config.stall_seconds)
    return create_trainer(job, job.create_initial_state(None), supervisor)


def sum_worker_rates(
    measure_stage: Callable[..., float], env: ResolvedEnv, job: TrainingJob, seconds: float
) -> float:
    """Return the total rate of independent serial workers, each with a shard of the envs."""
    worker_count = job.topology.worker_count or 1
    core_count = job.topology.core_count if worker_count == 1 else 1
    topology = Topology("serial", "local", "serial", 1, 1, core_count, job.topology.env_multiple)
    shards = np.array_split(np.arange(job.config.envs), worker_count)
    configs = [replace(job.config, envs=len(shard), workers=1, mode="serial") for shard in shards]
    jobs = [TrainingJob.from_env(config, topology, env) for config in configs]
    if worker_count == 1:
        return measure_stage(jobs[0], seconds)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(worker_count, context) as pool:
        barrier = manager.Barrier(worker_count)
        return sum(pool.map(partial(measure_stage, seconds=seconds, barrier=barrier), jobs))


def main() -> None:
    seconds, stages = float(sys.argv[1]), sys.argv[2].split(",")
    options = validate_options(parse_arguments(sys.argv[3:]))
    env = resolve_env_from_options(options)
    config, topology, _ = resolve_config(options, env, get_allowed_core_count())
    job = TrainingJob.from_env(config, topology, env)
    stage_functions: dict[str, Callable[[TrainingJob, float], float]] = {
        "simulation": partial(sum_worker_rates, measure_simulation, env),
        "inference": measure_inference,
        "training": measure_training,
    }
    if topology.sampler == "serial":
        stage_functions["inference"] = partial(sum_worker_rates, measure_inference, env)
    rates = {stage: round(stage_functions[stage](job, seconds)) for stage in stages}
    print(json.dumps(asdict(config) | rates))


if __name__ == "__main__":
    with handle_command_errors(interrupt_status=1):
        main()
