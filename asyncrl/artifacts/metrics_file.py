"""Reads a run's metrics.jsonl. It imports no torch, so that `plot` starts quickly."""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asyncrl.errors import RunError

METRICS_FILE = "metrics.jsonl"

type MetricsRecord = dict[str, Any]


def read_records(run_directory: Path) -> list[MetricsRecord]:
    """Return all records, except those that a crash or a full disk truncated."""
    return list(_parse_lines(_read_lines(run_directory)))


def read_metric_points(
    run_directory: Path, *metrics: str, max_count: int | None = None
) -> list[tuple[float, ...]]:
    """Return the values of `metrics` from the records that have all of them, sorted by the first.

    With `max_count`, the records that have the last metric are subsampled evenly to that many.
    """
    key = f"{json.dumps(metrics[-1])}:".encode()
    null_entry = key + b" null"
    lines = [line for line in _read_lines(run_directory) if key in line and null_entry not in line]
    # Parsing dominates the cost. The last line may be truncated, so the one before is also kept.
    stride = max(1, math.ceil(len(lines) / max_count)) if max_count else 1
    selected = lines[:-2:stride] + lines[-2:]
    points: list[Any] = [tuple(map(record.get, metrics)) for record in _parse_lines(selected)]
    return sorted({p[0]: p for p in points if all(map(is_finite_number, p))}.values())


def is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _read_lines(run_directory: Path) -> Iterator[bytes]:
    try:
        with (run_directory / METRICS_FILE).open("rb") as file:
            yield from file
    except FileNotFoundError:
        return  # nothing is logged yet
    except OSError as error:
        raise RunError(f"cannot read {run_directory / METRICS_FILE}: {error.strerror}") from None


def _parse_lines(lines: Iterable[bytes]) -> Iterator[MetricsRecord]:
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            continue
        if isinstance(record, dict):
            yield record
