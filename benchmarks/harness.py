"""Starts, stops and measures training runs, and reports targets, for all benchmarks."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import psutil
import tyro

import asyncrl
from asyncrl.artifacts.metrics_file import METRICS_FILE, MetricsRecord
from asyncrl.cli import handle_command_errors
from asyncrl.config import Options
from asyncrl.envs.factory import resolve_env_from_options
from asyncrl.errors import RunError
from asyncrl.loggers.summary import Run
from asyncrl.results.subprocesses import kill_session
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import resolve_config


def run_benchmark(main: Callable[..., bool | None], description: str | None) -> None:
    """Call `main` with its parameters as flags. Exit with status 1 if it returns False."""
    with handle_command_errors(interrupt_status=1):
        sys.exit(int(tyro.cli(main, description=description) is False))


def report_target(is_met: bool, name: str, result: str) -> bool:
    print(f"{'ok' if is_met else 'MISSED':7}{name}: {result}", flush=True)
    return is_met


def create_job(options: Options, core_count: int) -> TrainingJob:
    env = resolve_env_from_options(options)
    config, topology, _ = resolve_config(options, env, core_count)
    return TrainingJob.from_env(config, topology, env)


@contextmanager
def fit_temporary_run(env: Any = None, **options: Any) -> Iterator[Run]:
    """Train in this process without console output, and delete the run directory on exit."""
    with tempfile.TemporaryDirectory() as run_directory:
        with redirect_stdout(None):
            run = asyncrl.fit(env, run_dir=run_directory, **options)
        yield run


@contextmanager
def start_command(command: str, *flags: object) -> Iterator[psutil.Popen]:
    """Start `python -m asyncrl.<command>` in a new session, and kill that session on exit."""
    arguments = [sys.executable, "-m", f"asyncrl.{command}", *map(str, flags)]
    with psutil.Popen(arguments, stdout=DEVNULL, start_new_session=True) as process:
        try:
            yield process
        finally:
            kill_session(process.pid)


def wait_for_success(process: psutil.Popen) -> None:
    if status := process.wait():
        raise RunError(f"the command exited with status {status}")


def run_command(command: str, *flags: object) -> None:
    with start_command(command, *flags) as process:
        wait_for_success(process)


def read_metrics(run_directory: str | Path) -> list[MetricsRecord]:
    """Return the complete records of a run, which may be active. A corrupt record raises."""
    path = Path(run_directory, METRICS_FILE)
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def measure_seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start
