"""A worker's link to its supervisor: a heartbeat counter and a message channel."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncrl.spec import EnvStatistics

COUNTER, INITIALIZED = range(2)  # indices into a heartbeat
POLL_TIMEOUT_SECONDS = 0.1  # of every blocking wait, so that it sends heartbeats and sees signals

_STARTUP_TIMEOUT_SECONDS = 300.0  # for imports, compilation and an env's first reset
_MAX_POLL_INTERVAL_SECONDS = 1.0


class WorkerFailure(NamedTuple):
    """A process, or the env group in one, has failed and is being restarted."""

    cause: str  # a predicate for `name`, such as "was killed by SIGKILL"; may end in a traceback
    name: str = ""  # each supervisor that forwards the message appends its worker's name
    step_count: int | None = None  # of a failed env group, since its envs were created


class InfoSums(NamedTuple):
    """The numeric entries of the envs' `info` since the previous message."""

    sums: dict[str, tuple[float, int]]  # total and count, by metric
    ignored_keys: list[str]  # keys with non-numeric values


class EnvStatisticsUpdate(NamedTuple):
    """The current statistics of one env group's normalizing wrappers."""

    statistics: EnvStatistics


type WorkerMessage = WorkerFailure | InfoSums | EnvStatisticsUpdate


@dataclass(frozen=True)
class WorkerContext:
    heartbeat: list[int] | memoryview = field(default_factory=lambda: [0, 0])
    send_message: Callable[[Any], None] = lambda _: None
    env_statistics: EnvStatistics | None = None  # the latest, from which new envs continue

    def send_heartbeat(self) -> None:
        """Call it after each unit of work, and while waiting for another process."""
        self.heartbeat[COUNTER] += 1

    def set_initialized(self, is_initialized: bool) -> None:
        """Select the normal timeout, or the longer one for start-up. Also sends a heartbeat."""
        self.heartbeat[INITIALIZED] = is_initialized
        self.heartbeat[COUNTER] += 1


worker_context = ContextVar("worker_context", default=WorkerContext())  # noqa: B039 (never read)


class PolledTimer:
    """Measures a wait that polls it regularly, without the time that the process was suspended."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._elapsed_seconds, self._last_poll_time = 0.0, time.monotonic()

    def poll_seconds(self) -> float:
        """Return the time since the reset. Each call adds at most `_MAX_POLL_INTERVAL_SECONDS`."""
        now = time.monotonic()
        self._elapsed_seconds += min(now - self._last_poll_time, _MAX_POLL_INTERVAL_SECONDS)
        self._last_poll_time = now
        return self._elapsed_seconds


class HeartbeatMonitor:
    def __init__(self, heartbeat: Sequence[int], timeout_seconds: float) -> None:
        self._heartbeat, self._timeout_seconds = heartbeat, timeout_seconds
        self._last_count, self._idle_timer = heartbeat[COUNTER], PolledTimer()

    def check_timeout(self) -> str | None:
        """Return the cause of failure if the heartbeat counter has timed out, else None.

        Until the worker is initialized, the timeout is at least `_STARTUP_TIMEOUT_SECONDS`.
        """
        if (count := self._heartbeat[COUNTER]) != self._last_count:
            self._last_count = count
            self._idle_timer.reset()
        timeout = self._timeout_seconds
        if not self._heartbeat[INITIALIZED]:
            timeout = max(timeout, _STARTUP_TIMEOUT_SECONDS)
        if self._idle_timer.poll_seconds() <= timeout:
            return None
        return f"was unresponsive for {timeout:g} s (see --stall-seconds)"
