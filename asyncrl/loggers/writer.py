"""Forwards metrics.jsonl to a `MetricsWriter`.

The file is the queue, so a slow writer neither delays training nor loses records.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from asyncrl.artifacts.metrics_file import is_finite_number
from asyncrl.utils.files import WriteError, write_atomically
from asyncrl.utils.masking import SecretMasker

_POLL_INTERVAL_SECONDS = 0.25
_STEP_LIMIT = 2**63  # TensorBoard stores a step as int64


class MetricsWriter(Protocol):
    offset_file_name: str
    """The file in the run directory that stores how much of metrics.jsonl it has received."""
    is_new: bool
    """Whether it has yet to receive the records of earlier training sessions."""

    def log(self, steps: int, scalars: dict[str, float], videos: dict[str, Path]) -> None: ...

    def close(self, summary: dict[str, Any]) -> None:
        """`summary` is empty if the run failed."""


def forward_metrics(
    make_writer: Callable[[], MetricsWriter],
    metrics_file: Path,
    start_offset: int,
    summary_file: Path,
    stop_flag: Any,
    masker: SecretMasker,
) -> None:
    """Forward records until the shared `stop_flag` is set.

    `start_offset` is the byte at which this training session's records begin.
    """
    writer = make_writer()
    offset_file = metrics_file.with_name(writer.offset_file_name)
    offset = 0
    with suppress(FileNotFoundError, ValueError):  # a lost offset only causes repeated records
        offset = 0 if writer.is_new else min(int(offset_file.read_bytes()), start_offset)
    while True:
        is_last_pass = stop_flag.value
        with metrics_file.open("rb") as file:
            file.seek(offset)
            while (line := file.readline()).endswith(b"\n"):
                offset += len(line)
                _forward_record(line, writer, metrics_file.parent, masker)
                with suppress(WriteError):  # a full disk only causes repeated records
                    write_atomically(offset_file, b"%d" % offset)
        if is_last_pass:
            break
        time.sleep(_POLL_INTERVAL_SECONDS)
    writer.close(json.loads(summary_file.read_bytes()) if summary_file.exists() else {})


def _forward_record(
    line: bytes, writer: MetricsWriter, run_directory: Path, masker: SecretMasker
) -> None:
    """Skip a line that is not a record with a step count, such as one that a crash truncated."""
    try:
        record = json.loads(line)
        steps = record["steps"]
    except ValueError, LookupError, TypeError, RecursionError:
        return
    if not (is_finite_number(steps) and 0 <= steps < _STEP_LIMIT):
        return
    scalars = {
        masker.mask_text(name): value
        for name, value in record.items()
        if isinstance(value, float) or is_finite_number(value)
    }
    video = run_directory / str(record.get("eval/video"))
    # Trackers upload the file, and a run directory may come from someone else.
    is_video = video.is_file() and video.resolve().is_relative_to(run_directory.resolve())
    is_video = is_video and video.suffix in (".gif", ".mp4")
    writer.log(int(steps), scalars, {"eval/video": video} if is_video else {})
