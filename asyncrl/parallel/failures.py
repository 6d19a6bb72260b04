"""Describes failures, and decides when repeated ones end a run."""

import logging
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import WorkerFailure

_MAX_FAILURES = 5  # of one worker, without progress between them
_RETRY_SECONDS = 10.0  # for envs that fail at varying steps, and so may yet complete a chunk
_MAX_REPEATED_WARNINGS = 5  # of one cause; later ones are logged when their count is a power of two

log = logging.getLogger("asyncrl")


def describe_exception(error: BaseException) -> str:
    """Return a `WorkerFailure.cause` that ends in the traceback of `error`."""
    summary = "raised"
    if isinstance(error, SystemExit):  # Python exits with 1 if the code is a message
        status = error.code if isinstance(error.code, int) else error.code is not None
        summary = f"exited with status {status:d} by raising"
    return f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()}"


@contextmanager
def convert_exit_to_error(name: str) -> Iterator[None]:
    """Raise `RunError` if the user's code in the body, which is called `name`, calls `sys.exit`."""
    try:
        yield
    except SystemExit as error:
        raise RunError(f"{name} {describe_exception(error)}") from None


def summarize_cause(cause: str) -> tuple[str, str]:
    """Return the first and last lines of `cause` as one line, and its traceback."""
    first_line, *details = cause.splitlines()
    return " ".join([first_line, *details[-1:]]), "\n".join(details)


@dataclass
class _FailureSequence:
    """Consecutive failures of one worker."""

    start_time: float
    trained_steps: int  # of the run, at the last failure
    step_counts: list[int | None] = field(default_factory=list)


class RestartLimiter:
    """Counts and logs a run's restarts, and ends the run if one worker fails without progress.

    An env group has made progress if it completed a chunk of `rollout_length` steps. A process has
    if the run has trained on more steps since its previous failure.
    """

    def __init__(self, rollout_length: int) -> None:
        self.restart_count = 0
        self._rollout_length = rollout_length
        self._sequences: dict[str, _FailureSequence] = {}
        self._cause_counts = Counter[str]()

    def record_failure(self, failure: WorkerFailure, trained_steps: int) -> None:
        now, (cause, name, step_count) = time.monotonic(), failure
        sequence = self._sequences.get(name)
        if sequence is None or (
            trained_steps > sequence.trained_steps
            if step_count is None
            else step_count >= self._rollout_length
        ):
            sequence = self._sequences[name] = _FailureSequence(now, trained_steps)
        sequence.trained_steps = trained_steps
        sequence.step_counts.append(step_count)
        is_random = len(set(sequence.step_counts)) > 1
        may_retry = is_random and now - sequence.start_time < _RETRY_SECONDS
        if (count := len(sequence.step_counts)) >= _MAX_FAILURES and not may_retry:
            raise RunError(
                f"aborted after {count:,} failures of {name} without progress; it last {cause}"
            )
        self.restart_count += 1
        self._log_restart(name, cause)

    def _log_restart(self, name: str, cause: str) -> None:
        summary, details = summarize_cause(cause)
        self._cause_counts[key := summary.partition(":")[0]] += 1  # without an exception's message
        if (count := self._cause_counts[key]) > _MAX_REPEATED_WARNINGS:
            if count.bit_count() > 1:
                return
            summary += f" ({count:,} such failures so far)"
        log.warning(f"Restarting {name}, which {summary}", extra={"details": details})
