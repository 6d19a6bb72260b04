"""Reads and writes the files of a run directory."""

import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout

from asyncrl.artifacts.checkpoint import Checkpoint, CorruptCheckpointError
from asyncrl.artifacts.metrics_file import METRICS_FILE, MetricsRecord
from asyncrl.config import Config
from asyncrl.errors import OptionError, RunError
from asyncrl.options import format_toml
from asyncrl.utils.files import TEMPORARY_PREFIX, WriteError, append_atomically, write_atomically

_MAX_CHECKPOINTS = 3
_MAX_CONSECUTIVE_SAVE_FAILURES = 5
_OUTPUT_PATTERNS = (
    "config.toml", "summary.json", "curve.png", "lineage.jsonl", "wandb.json", "videos/step-*",
)  # fmt: skip
_LOG_START = re.compile(rb"[\d-]{10} [\d:]{8} Training into |\Z")

log = logging.getLogger("asyncrl")


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / METRICS_FILE
        self.summary_file, self.log_file = self.path / "summary.json", self.path / "log.txt"
        self._checkpoint_directory = self.path / "checkpoints"
        self._best_file = self._checkpoint_directory / "best.pt"

    @classmethod
    def create_unique(cls, env_name: str) -> RunDirectory:
        """Create a new directory under runs/, named after `env_name` and the time."""
        label = re.sub(r"[^\w.-]+", "-", env_name).strip("-.")[:60]
        stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in count(1):
            directory = cls(Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
            with suppress(FileExistsError):
                directory.path.mkdir(parents=True)
                break
        return directory

    @property
    def contains_run(self) -> bool:
        has_checkpoints = bool(self.list_checkpoints()) or self._best_file.exists()
        return has_checkpoints or self.metrics_file.exists()

    def list_checkpoints(self) -> list[Path]:
        return sorted(self._checkpoint_directory.glob(f"step-{'[0-9]' * 13}.pt"))

    @contextmanager
    def lock(self) -> Iterator[RunDirectory]:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise RunError(f"{self.path} is in use by an active run") from None
        except OSError as error:
            message = f"cannot use {self.path} as a run directory: {error.strerror}"
            raise OptionError(message) from None
        try:
            if not self.contains_run and (path := self._find_foreign_file()):
                raise OptionError(f"{path} is not a run's; move it, or choose another --run-dir")
            for path in self.log_file, self.metrics_file:  # the others are replaced, not modified
                if path.is_symlink() and path.resolve().parent != self.path.resolve():
                    raise OptionError(f"{path} links outside the run; replace it with a copy")
            yield self
        finally:
            lock.release()

    def load(self, name: str = "latest") -> Checkpoint:
        """Load the `best` checkpoint, or the `latest` valid one."""
        if not self.contains_run:
            raise OptionError(f"{self.path} is not a run directory")
        if name == "best":
            if not self._best_file.exists():
                raise OptionError(f"{self.path} has no best checkpoint: it has no return yet")
            return Checkpoint.load(self._best_file)
        for path in reversed(self.list_checkpoints()):
            try:
                return Checkpoint.load(path)
            except CorruptCheckpointError as error:
                log.warning("%s; trying the previous one", error)
        raise RunError(
            f"{self._checkpoint_directory} contains no valid step checkpoint; "
            "a new run needs a directory without metrics.jsonl and checkpoints/best.pt"
        )

    def read_best_score(self) -> float:
        """Return the `compute_score` of best.pt, or minus infinity if there is no valid one."""
        try:
            best = Checkpoint.load(self._best_file)
        except CorruptCheckpointError:
            return -math.inf
        score = compute_score(best.config, best.steps, best.learner["recent_returns"])
        return -math.inf if score is None else score

    def reset_to(self, start: Checkpoint) -> None:
        """Write `start` and its config, and discard everything that was recorded after it."""
        try:
            self._checkpoint_directory.mkdir(exist_ok=True)
            if not self.contains_run:  # a config.toml without a checkpoint is the user's
                self.save(start)
            toml = format_toml(replace(start.config, run_dir=None))
            write_atomically(self.config_file, toml.encode())
            self.summary_file.unlink(missing_ok=True)
            for path in self.list_checkpoints():
                if path > self._get_checkpoint_path(start.steps):
                    path.replace(path.with_suffix(".damaged"))
            for path in self._checkpoint_directory.glob(f"{TEMPORARY_PREFIX}*"):
                path.unlink()
            self.save(start)  # it records which options in config.toml were auto-resolved
            self._truncate_metrics(start.steps)
        except OSError as error:
            raise WriteError(self.path, error) from None

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self._get_checkpoint_path(checkpoint.steps))
        if "lineage" in checkpoint.learner:
            write_atomically(self.path / "lineage.jsonl", checkpoint.learner["lineage"].encode())
        for path in self.list_checkpoints()[:-_MAX_CHECKPOINTS]:
            path.unlink(missing_ok=True)

    def save_best(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(self._best_file)

    def _find_foreign_file(self) -> Path | None:
        """Return a file that a new run would replace or append to."""
        paths = [path for pattern in _OUTPUT_PATTERNS for path in self.path.glob(pattern)]
        if self.log_file.is_file():  # a run that fails during its startup leaves only this
            with self.log_file.open("rb") as file:
                if not _LOG_START.match(file.read(100)):
                    paths.append(self.log_file)
        return next(iter(paths), None)

    def _truncate_metrics(self, max_steps: int) -> None:
        """Remove the records after `max_steps`, and an incomplete last one."""
        with self.metrics_file.open("a+b") as file:
            file.seek(0)
            lines = file.readlines()
            while lines and not _is_valid_record(lines[-1], max_steps):
                lines.pop()
            file.truncate(sum(map(len, lines)))

    def _get_checkpoint_path(self, steps: int) -> Path:
        return self._checkpoint_directory / f"step-{steps:013d}.pt"


class RunWriter:
    """Writes metrics records and checkpoints, and retries while the disk is full."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._pending_lines = ""
        self._failure_count = 0
        self._best_score = directory.read_best_score()
        self._unsaved_best: Checkpoint | None = None

    def update_best(self, score: float | None, create_checkpoint: Callable[[], Checkpoint]) -> None:
        """Keep the current state if no earlier `score` is higher, until the next checkpoint."""
        if score is not None and score >= self._best_score:
            # An algorithm's state may refer to the tensors that it continues to train.
            self._best_score, self._unsaved_best = score, deepcopy(create_checkpoint())

    def write(
        self, record: MetricsRecord | None, checkpoint: Checkpoint | None, is_final: bool = False
    ) -> None:
        self._pending_lines += f"{json.dumps(record)}\n" if record else ""
        try:
            if checkpoint:
                if self._unsaved_best:
                    self._directory.save_best(self._unsaved_best)
                    self._unsaved_best = None
                self._directory.save(checkpoint)
                self._failure_count = 0
            append_atomically(self._directory.metrics_file, self._pending_lines.encode())
            self._pending_lines = ""
        except WriteError as error:
            self._failure_count += bool(checkpoint)
            if is_final or self._failure_count >= _MAX_CONSECUTIVE_SAVE_FAILURES:
                raise
            if checkpoint:
                log.warning("%s; training continues, and will retry", error)


def compute_score(config: Config, steps: int, recent_returns: Sequence[float]) -> float | None:
    """Return the value that best.pt maximizes, or None if the run has no return yet."""
    if not recent_returns:
        return None
    # A return against past versions does not measure strength, so self-play prefers the latest.
    return steps if config.self_play else fmean(recent_returns)


def _is_valid_record(line: bytes, max_steps: int) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return line.endswith(b"\n") and json.loads(line)["steps"] <= max_steps
    return False
