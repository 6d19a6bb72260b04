"""Builds the trainer's components for tests, and runs its commands."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs.factory import resolve_env_from_options
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.factory import create_trainer
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.utils.torch_setup import preserve_torch_state

SMALL_OPTIONS = {"envs": 4, "rollout": 8, "hidden": (16,), "core_size": 8, "epochs": 1}
EVERY_BATCH = {"checkpoint_seconds": 1e-9}  # a metrics record and a checkpoint after each batch

CARTPOLE_FLAGS = "--env CartPole-v1 --run-dir run --device cpu"
FAULT_INJECTION_FLAGS = "--env toy_envs:FaultInjectionEnv --run-dir run --device cpu"
SYNC_FLAGS, ASYNC_FLAGS = "--mode sync --workers 2", "--mode async"


def mark_slow(*values):
    """Return a case for `pytest.mark.parametrize` that runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def fit_small_run(env="CartPole-v1", **options):
    """Call `fit` with `SMALL_OPTIONS`, by default in serial mode on the CPU, into ./run."""
    defaults = {"mode": "serial", "run_dir": "run", "device": "cpu"}
    return asyncrl.fit(env, **defaults | SMALL_OPTIONS | options)


@contextmanager
def create_test_trainer(env, env_kwargs=None, **options):
    """Yield a learner and its sampler."""
    resolved_env = resolve_env_from_options(options | {"env_kwargs": env_kwargs or {}}, env)
    defaults = {"env": "test", "mode": "serial", "device": "cpu", "precision": "fp32"}
    config, topology, _ = resolve_config(defaults | SMALL_OPTIONS | options, resolved_env, 1)
    job = TrainingJob.from_env(config, topology, resolved_env)
    state, supervisor = job.create_initial_state(None), Supervisor(print, config.stall_seconds)
    with preserve_torch_state(), create_trainer(job, state, supervisor) as trainer:
        yield trainer.learner, trainer.sampler


def load_learner_state(run_directory="run"):
    return RunDirectory(run_directory).load().learner


def read_log(run_directory="run"):
    return Path(run_directory, "log.txt").read_text()


def read_run_files(run_directory="run"):
    paths = [path for path in Path(run_directory).rglob("*") if path.name != ".lock"]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def corrupt_all_but_oldest_checkpoint(run_directory="run"):
    for path in sorted(Path(run_directory).glob("checkpoints/step-*"))[1:]:
        path.write_bytes(b"")


def read_metrics(run_directory):
    text = Path(run_directory, "metrics.jsonl").read_text()
    return [json.loads(line) for line in text.split("\n")[:-1]]


@contextmanager
def start_command(command, flags):
    """Start `python -m asyncrl.<command>` in a new session, and kill what is left of it on exit."""
    with psutil.Popen(
        [sys.executable, "-m", f"asyncrl.{command}", *flags.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for member in list_session_processes(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def list_session_processes(leader):
    """Return the live processes of a command from `start_command`, including itself."""
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def list_workers(parent=None):
    """Return the live worker processes of `parent`, in start order."""
    children = sorted((parent or psutil.Process()).children(), key=lambda child: child.pid)
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "spawn_main" in " ".join(child.cmdline())]


def wait_for_exit(process):
    """Return the exit status and output, once no process of the command is left."""
    output, _ = process.communicate(timeout=120)
    wait_until(lambda: not list_session_processes(process), timeout_seconds=10)
    return process.returncode, output


def run_command(command, flags):
    with start_command(command, flags) as process:
        return wait_for_exit(process)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def wait_for_training():
    wait_until(lambda: Path("run/metrics.jsonl").exists() and read_metrics("run"))
