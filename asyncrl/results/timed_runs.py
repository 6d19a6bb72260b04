"""Runs the `train` command in a subprocess, and measures its steady-state throughput.

It imports no torch, so that a broken install fails only the subprocess.
"""

import json
import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import linear_regression
from typing import Any

from asyncrl.artifacts.metrics_file import MetricsRecord, is_finite_number, read_records
from asyncrl.config import Options
from asyncrl.errors import RunError
from asyncrl.results.subprocesses import run_python

_RUN_DIRECTORY_NAME = "run"
_VERIFIED_OPTIONS = ("device", "backend", "mode")


@dataclass(frozen=True)
class TimedRun:
    """What remains of a run after its directory is deleted.

    Attributes:
        error: Why the run is not a valid measurement, or None.
        output: The command's stdout and stderr, or log.txt after a worker restart.
        records: The contents of metrics.jsonl.
        config: The contents of config.toml.
        summary: The contents of summary.json.
    """

    error: str | None
    output: str
    records: list[MetricsRecord] = field(default_factory=list)
    config: Options = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def steps_per_second(self) -> float:
        """The steady-state throughput, or NaN if the run ended during its warm-up."""
        records = _select_steady_records(self.records)
        return compute_steps_per_second(records) if len(records) > 1 else math.nan


def run_training(
    flags: Sequence[str], timeout_seconds: float, steady_seconds: float = math.inf
) -> TimedRun:
    """Run `asyncrl train`. A worker restart, or a fallback from a requested option, is an error.

    Args:
        flags: The command's flags, without `--run-dir`.
        timeout_seconds: The limit on the whole command, including start-up and compilation.
        steady_seconds: Stop the run after this long in steady state. `--seconds` cannot do that,
            because it includes the warm-up.
    """
    timed_records: list[MetricsRecord] = []  # without the partial interval that follows SIGTERM

    def should_stop(directory: Path) -> bool:
        records = read_records(directory / _RUN_DIRECTORY_NAME)
        times = [record["seconds"] for record in _select_steady_records(records)]
        if times and times[-1] - times[0] >= steady_seconds:
            timed_records.extend(records)
        return bool(timed_records) or any(record.get("restarts") for record in records)

    arguments = ["-m", "asyncrl.train", *flags, "--run-dir", _RUN_DIRECTORY_NAME]
    with run_python(arguments, timeout_seconds, should_stop) as (directory, output, error):
        directory /= _RUN_DIRECTORY_NAME
        records = timed_records or read_records(directory)
        if error or not (directory / "summary.json").exists():
            return TimedRun(error or "exited without a summary.json", output, records)
        config = tomllib.loads((directory / "config.toml").read_text())
        summary = json.loads((directory / "summary.json").read_text())
        if summary["restarts"]:  # only the log has the worker's traceback
            error, output = "restarted a worker", (directory / "log.txt").read_text().strip()
        elif steady_seconds < math.inf and not timed_records:
            error = f"stopped before {steady_seconds:g} s of training in steady state"
    return TimedRun(_find_fallback(flags, config) or error, output, records, config, summary)


def compute_steps_per_second(records: Sequence[MetricsRecord], warmup_seconds: float = 0) -> float:
    """Return the least-squares slope of steps over time, from `warmup_seconds` on.

    The first record follows the first batch, so startup is always excluded.
    """
    points = [(r["seconds"], r["steps"]) for r in records if _has_steps_and_seconds(r)]
    points = [point for point in points if point[0] >= warmup_seconds]
    if len(points) < 2:
        raise RunError(f"steps/s needs 2 metrics records, got {len(points)}; train for longer")
    return linear_regression(*zip(*points, strict=True)).slope


def _select_steady_records(records: Sequence[MetricsRecord]) -> list[MetricsRecord]:
    """Drop the warm-up, which ends one record after the first update.

    It includes compilation, filling a replay buffer and capturing CUDA graphs.
    """
    return [r for r in records if _has_steps_and_seconds(r) and _has_update(r)][1:]


def _has_steps_and_seconds(record: MetricsRecord) -> bool:
    return is_finite_number(record.get("steps")) and is_finite_number(record.get("seconds"))


def _has_update(record: MetricsRecord) -> bool:
    return any("loss" in name for name in record) or bool(record.get("generation"))


def _find_fallback(flags: Sequence[str], config: Options) -> str | None:
    values = dict(pairwise(flags))
    for name in _VERIFIED_OPTIONS:
        if (requested := values.get(f"--{name}", "auto")) not in ("auto", config[name]):
            return f"ran with --{name} {config[name]} instead of {requested}"
    return None
