"""Starts worker processes, detects their failures, and restarts them, warns or aborts."""

import logging
import math
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from asyncrl.errors import RunError
from asyncrl.parallel.failures import summarize_cause
from asyncrl.parallel.heartbeat import (
    EnvStatisticsUpdate,
    HeartbeatMonitor,
    WorkerContext,
    WorkerFailure,
    worker_context,
)
from asyncrl.parallel.process import (
    WorkerError,
    WorkerFinished,
    WorkerLost,
    WorkerProcess,
    shutdown_workers,
)
from asyncrl.parallel.watchdog import interrupt_on_timeout
from asyncrl.spec import EnvStatistics

_OPEN_FILE_LIMIT = 8192  # a worker needs about eight, and the usual limit is 1,024

log = logging.getLogger("asyncrl")


class Restart(NamedTuple):
    """Report a `WorkerFailure`, then call `start`, which must start the worker again."""

    start: Callable[[], None]


class Warn(NamedTuple):
    """Log a warning that ends in `suffix`, and continue without the worker."""

    suffix: str


class Abort(NamedTuple):
    """Raise `RunError` with `template`, whose fields are `name` and `cause`."""

    template: str


type FailurePolicy = Restart | Warn | Abort


class Supervisor:
    """Owns a set of named workers, and applies each one's failure policy in `poll_workers`.

    A worker that has workers creates its supervisor with `from_worker_context`, so all messages
    reach the root process. A worker is initialized once it has taken a step or sent a message.

    Args:
        handle_message: Receives the workers' messages, `WorkerFailure`s and `WorkerFinished`s.
        timeout_seconds: A worker without a heartbeat for this long has failed.
        on_poll: Called by every `poll_workers`. It may raise to stop the caller.
        poll_interval_seconds: The minimum interval at which the workers are checked.
    """

    def __init__(
        self,
        handle_message: Callable[[Any], None],
        timeout_seconds: float = math.inf,
        on_poll: Callable[[], None] = lambda: None,
        poll_interval_seconds: float = 0.1,
    ) -> None:
        self._handle_message, self.timeout_seconds = handle_message, timeout_seconds
        self._on_poll, self._poll_interval_seconds = on_poll, poll_interval_seconds
        self._workers: dict[str, tuple[WorkerProcess, FailurePolicy]] = {}
        self._initialized_names: set[str] = set()
        self._next_poll_time = 0.0
        self.env_statistics: EnvStatistics = {}  # the latest, which new workers receive
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILE_LIMIT)), hard))

    @classmethod
    def from_worker_context(cls, timeout_seconds: float) -> Supervisor:
        context = worker_context.get()

        def send_to_parent(message: Any) -> None:
            if not isinstance(message, WorkerFinished):  # the parent would stop this process
                context.send_message(message)

        supervisor = cls(send_to_parent, timeout_seconds, context.send_heartbeat)
        supervisor.env_statistics.update(context.env_statistics or {})
        return supervisor

    def create_sibling(self) -> Supervisor:
        """Return a supervisor with the same settings, for workers that are polled separately."""
        return Supervisor(self._handle_message, self.timeout_seconds, self._on_poll)

    @property
    def worker_names(self) -> list[str]:
        return list(self._workers)

    def start_worker(
        self, name: str, target: Callable, *arguments: Any, on_failure: FailurePolicy
    ) -> None:
        """Run `target(*arguments)` in a new process. Messages refer to it as `name`."""
        process = WorkerProcess(name, target, arguments, self.timeout_seconds, self.env_statistics)
        self._workers[name] = process, on_failure

    def poll_workers(self) -> None:
        """Forward messages and handle failures. Call it regularly, including while waiting.

        Raises:
            RunError: If a worker raised one, raised before it was initialized, or has the policy
                `Abort`. A worker with the policy `Warn` never causes one.
        """
        self._on_poll()
        if time.monotonic() < self._next_poll_time:
            return
        self._next_poll_time = time.monotonic() + self._poll_interval_seconds
        restarts = {name: self._poll_worker(name) for name in self.worker_names}
        for name, restart in restarts.items():
            if restart and name not in self._workers:  # an earlier restart may have started it
                restart.start()

    def forward_message(self, name: str, message: Any) -> None:
        """Pass a message from the worker `name` to `handle_message`."""
        self._initialized_names.add(name)
        if isinstance(message, WorkerFailure):
            message = message._replace(name=f"{message.name} of {name}" if message.name else name)
        elif isinstance(message, EnvStatisticsUpdate):
            self.env_statistics.update(message.statistics)
        self._handle_message(message)

    def drain_messages(self) -> None:
        """Forward the pending messages at the end of a run, and ignore failures."""
        for name, (process, _) in self._workers.items():
            for event in process.poll_events():
                if not isinstance(event, WorkerError | WorkerLost):
                    with suppress(RunError):
                        self.forward_message(name, event)

    def stop_workers(self, names: Iterable[str]) -> None:
        shutdown_workers([self._workers.pop(name)[0] for name in names if name in self._workers])

    def kill_workers(self) -> None:
        """Stop all workers without waiting for a clean exit."""
        while self._workers:
            self._workers.popitem()[1][0].terminate()

    def close(self) -> None:
        self.stop_workers(self.worker_names)

    @contextmanager
    def supervise_local_envs(self, env_step: Callable) -> Iterator[None]:
        """Receive messages from envs in this process, and time out their calls of `env_step`."""
        send_message = partial(self.forward_message, "the env group")
        context = WorkerContext(send_message=send_message, env_statistics=self.env_statistics)
        monitor = HeartbeatMonitor(context.heartbeat, self.timeout_seconds)
        with worker_context.set(context), interrupt_on_timeout(monitor, env_step):
            yield

    def _poll_worker(self, name: str) -> Restart | None:
        process, policy = self._workers[name]
        for event in process.poll_events():
            if isinstance(event, WorkerFinished | WorkerError | WorkerLost):
                break
            self.forward_message(name, event)
        else:
            event = None
        if process.is_initialized:
            self._initialized_names.add(name)
        if event is None:
            return None
        self._workers.pop(name)[0].terminate()
        if isinstance(event, WorkerFinished):
            self._handle_message(event)
            return None
        return self._apply_failure_policy(name, policy, event)

    def _apply_failure_policy(
        self, name: str, policy: FailurePolicy, event: WorkerError | WorkerLost
    ) -> Restart | None:
        cause = event.cause
        match policy, event:
            case Warn(suffix), _:
                summary, details = summarize_cause(cause)
                log.warning(f"{name} {summary}; {suffix}", extra={"details": details})
            case _, WorkerError(message=str(message)):
                raise RunError(message)
            case _, WorkerError() if name not in self._initialized_names:
                raise RunError(f"{name} failed to start; it {cause}")  # a retry would fail too
            case Abort(template), _:
                raise RunError(template.format(name=name, cause=cause))
            case Restart() as restart, _:
                self._handle_message(WorkerFailure(cause, name))
                return restart
        return None
