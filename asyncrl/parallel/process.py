"""`WorkerProcess`: a child process that reports how it ended and never outlives its parent."""

import ctypes
import gc
import multiprocessing
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import spawn
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, TextIO, cast

import psutil

from asyncrl.errors import RunError
from asyncrl.parallel.failures import describe_exception
from asyncrl.parallel.heartbeat import INITIALIZED, HeartbeatMonitor, WorkerContext, worker_context
from asyncrl.parallel.signals import STOP_SIGNALS, block_signals
from asyncrl.spec import EnvStatistics

_SHUTDOWN_TIMEOUT_SECONDS = 2.0  # for a worker to close its envs
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
_MAX_OUTPUT_LENGTH = 2000  # a shorter message is one write, so threads cannot interleave theirs

_start_lock = threading.Lock()  # starting a worker changes global state


class WorkerFinished(NamedTuple):
    """The worker's target function returned."""

    result: Any


class WorkerError(NamedTuple):
    """The worker's target function raised."""

    cause: str
    message: str | None = None  # of a `RunError`, which is reported without a traceback


class WorkerLost(NamedTuple):
    """The process exited, was killed or timed out."""

    cause: str


class _ShutdownRequest(BaseException):
    """Not a `SystemExit`, which is a failure of the user's code."""


class _Output(NamedTuple):
    text: str


class WorkerProcess:
    """Runs `target(*arguments)` in a new process group, so that its subprocesses end with it."""

    def __init__(
        self,
        name: str,
        target: Callable,
        arguments: Sequence[Any],
        timeout_seconds: float,
        env_statistics: EnvStatistics,
    ) -> None:
        context = multiprocessing.get_context("spawn")  # forking breaks threads and CUDA
        self._heartbeat = cast(list[int], RawArray(ctypes.c_int64, 2))
        self._connection, child_connection = context.Pipe()
        main_arguments = child_connection, self._heartbeat, env_statistics, [target, *arguments]
        self._process = context.Process(target=_run_worker, args=main_arguments, name=name)
        # A child inherits the signal mask, so a stop signal cannot interrupt its imports.
        with _start_lock, block_signals(STOP_SIGNALS), _skip_main_module(), _limit_openmp_threads():
            self._process.start()
        child_connection.close()
        self._monitor = HeartbeatMonitor(self._heartbeat, timeout_seconds)

    @property
    def is_initialized(self) -> bool:
        return bool(self._heartbeat[INITIALIZED])

    def poll_events(self) -> Iterator[Any]:
        """Yield pending messages, then `WorkerFinished`, `WorkerError` or `WorkerLost`, if any."""
        cause = self._get_exit_cause() or self._monitor.check_timeout()  # first: no message is lost
        with suppress(EOFError, OSError):
            while self._connection.poll():
                if isinstance(event := self._connection.recv(), _Output):
                    sys.stdout.write(event.text)
                else:
                    yield event
        if cause:
            yield WorkerLost(cause)

    def request_shutdown(self) -> None:
        self._connection.close()

    def terminate(self, deadline: float = 0) -> None:
        """Wait until the monotonic `deadline` for an exit, then kill the process tree."""
        self._process.join(max(0, deadline - time.monotonic()))
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
            self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        self._process.join()
        self._process.close()
        self._connection.close()

    def _get_exit_cause(self) -> str | None:
        if (code := self._process.exitcode) is None:
            return None
        if code < 0:
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"


def shutdown_workers(workers: Sequence[WorkerProcess]) -> None:
    for worker in workers:
        worker.request_shutdown()
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    for worker in workers:
        worker.terminate(deadline)


def _run_worker(
    parent: Connection, heartbeat: Any, env_statistics: EnvStatistics, task: list[Any]
) -> None:
    os.setpgid(0, 0)
    for number in STOP_SIGNALS:  # a scheduler sends them to every process; the parent handles them
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to the terminal, this is a background group
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    heartbeat = memoryview(heartbeat).cast("B").cast("q")
    worker_context.set(WorkerContext(heartbeat, parent.send, env_statistics))
    for name in "stdout", "stderr":  # the dashboard's next redraw would erase direct output
        if sys.__stdout__ and sys.__stdout__.isatty() and getattr(sys, name).isatty():
            setattr(sys, name, _ForwardingStream(getattr(sys, name), parent))
    status = 1
    event: WorkerFinished | WorkerError | None = None
    try:
        _set_parent_death_signal()
        with suppress(_ShutdownRequest), _exit_on_shutdown_request(parent):
            event = WorkerFinished(operator.call(*task))
        task.clear()
        gc.collect()  # releases references to the parent's GPU memory, so that it can be freed
        status = 0
    except RunError as error:
        event = WorkerError(f"raised\n{error}", str(error))
    except (Exception, SystemExit) as error:
        event = WorkerError(describe_exception(error))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            if event:
                parent.send(event)
        if parent.poll():  # the parent may be dead, and unable to kill the envs' subprocesses
            _kill_process_tree()
        os._exit(status)  # unloading torch would only delay the parent


class _ForwardingStream:
    """Sends complete lines to the parent, which prints them above the dashboard."""

    def __init__(self, stream: TextIO, parent: Connection) -> None:
        self._stream, self._parent, self._partial_line = stream, parent, ""

    def write(self, text: str) -> int:
        lines, newline, self._partial_line = (self._partial_line + text).rpartition("\n")
        lines += newline
        try:
            for start in range(0, len(lines), _MAX_OUTPUT_LENGTH):
                self._parent.send(_Output(lines[start : start + _MAX_OUTPUT_LENGTH]))
        except OSError:  # the run is shutting down, and its dashboard is closed
            self._stream.write(lines)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _exit_on_shutdown_request(parent: Connection) -> Iterator[None]:
    """Raise `_ShutdownRequest` in the body when the parent closes its end of the pipe."""

    def wait_for_request() -> None:
        parent.poll(None)  # the parent never writes
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
        time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
        _kill_process_tree()

    def handle_signal(*_: object) -> None:
        if parent.poll():  # otherwise it is a stop signal, which the parent handles
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            raise _ShutdownRequest

    signal.signal(signal.SIGUSR1, handle_signal)
    threading.Thread(target=wait_for_request, daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _set_parent_death_signal() -> None:
    """Cover an env that hangs while holding the GIL, where no Python thread or handler runs.

    The kernel sends SIGQUIT when the parent dies. Its handler is C's `alarm`, which takes the
    signal's number, 3, as the seconds until a fatal SIGALRM.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGQUIT)


def _kill_descendants(pid: int | None) -> None:
    """Kill all descendants of `pid`, including those that have left its process group."""
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _kill_process_tree() -> None:
    _kill_descendants(os.getpid())
    os.killpg(0, signal.SIGKILL)


@contextmanager
def _skip_main_module() -> Iterator[None]:
    """Prevent this thread's children from running the user's script, which then needs no guard."""
    get_data, thread = spawn.get_preparation_data, threading.current_thread()

    def get_data_without_main(name: str) -> dict[str, Any]:
        data = get_data(name)
        if threading.current_thread() is not thread:
            return data
        return {key: value for key, value in data.items() if not key.startswith("init_main_from_")}

    spawn.get_preparation_data = get_data_without_main
    try:
        yield
    finally:
        spawn.get_preparation_data = get_data


@contextmanager
def _limit_openmp_threads() -> Iterator[None]:
    """Prevent NumPy and the envs' libraries from starting a thread per core in every child."""
    is_set_by_user = "OMP_NUM_THREADS" in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        yield
    finally:
        if not is_set_by_user:
            del os.environ["OMP_NUM_THREADS"]
