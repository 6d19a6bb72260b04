"""Measures the training throughput of a config."""

import sys
from dataclasses import replace

from asyncrl.config import Config
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import WorkerFailure
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.factory import create_trainer
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.topology import Topology
from asyncrl.utils.stopwatch import Stopwatch

_WARMUP_INTERVAL_COUNT = 5  # each has at least one batch, so that CUDA graphs are captured
_WARMUP_INTERVAL_SECONDS = 0.2
_TIMED_SECONDS = 3.0


def measure_steps_per_second(config: Config, topology: Topology, env: ResolvedEnv) -> float:
    """Train a new agent for a few seconds, without a run directory, and discard it.

    Start-up is excluded, and so is the replay warm-up, in which steps cost no updates.
    """
    config = replace(config, steps=sys.maxsize, target_return=None, replay_warmup=0)
    job = TrainingJob.from_env(config, topology, env)
    supervisor = Supervisor(_raise_on_failure, config.stall_seconds)
    with create_trainer(job, job.create_initial_state(None), supervisor) as trainer:
        for _ in range(_WARMUP_INTERVAL_COUNT):
            trainer.train_for(_WARMUP_INTERVAL_SECONDS)
        start_steps = trainer.get_progress().steps
        with Stopwatch() as stopwatch:
            trainer.train_for(_TIMED_SECONDS)
        return (trainer.get_progress().steps - start_steps) / stopwatch.elapsed_seconds


def _raise_on_failure(message: object) -> None:
    if isinstance(message, WorkerFailure):
        raise RunError(f"{message.name} {message.cause}")
