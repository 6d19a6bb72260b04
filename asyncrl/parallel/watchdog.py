"""Applies the stall timeout to envs that run in the root process, which no supervisor can kill."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from types import FrameType

from asyncrl.errors import RunError
from asyncrl.parallel.failures import convert_exit_to_error
from asyncrl.parallel.heartbeat import (
    POLL_TIMEOUT_SECONDS,
    HeartbeatMonitor,
    WorkerContext,
    worker_context,
)

_WATCHDOG_INTERVAL_SECONDS = 0.25
_MAX_IGNORED_SIGNALS = 20

# Commands set it. A library call must not end its caller's process.
may_exit_process = ContextVar("may_exit_process", default=False)


class HeartbeatTimeoutError(Exception):
    """Not a `TimeoutError`, which an env that waits on a socket may catch and retry."""


def call_with_stall_timeout[Result](
    function: Callable[[], Result], timeout_seconds: float
) -> Result:
    """Call a `function` that runs envs and sends heartbeats. In a worker, its supervisor times it.

    Raises:
        RunError: If it sends no heartbeat for `timeout_seconds`, or calls `sys.exit`.
    """

    def call_function() -> Result:
        with convert_exit_to_error("the env"):
            return function()

    if worker_context.get(None):
        return call_function()
    context = WorkerContext()
    monitor = HeartbeatMonitor(context.heartbeat, timeout_seconds)
    try:
        with worker_context.set(context):
            if threading.current_thread() is threading.main_thread():
                with interrupt_on_timeout(monitor, call_function):
                    return call_function()
            future = call_in_daemon_thread(call_function)  # which is abandoned if it blocks
            while not wait([future], POLL_TIMEOUT_SECONDS).done:
                if cause := monitor.check_timeout():
                    raise HeartbeatTimeoutError(f"the env {cause}")
            return future.result()
    except HeartbeatTimeoutError as error:
        raise RunError(str(error)) from error


def call_in_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's threads, this one cannot block the interpreter's exit."""
    future = Future[Result]()

    def set_result() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=set_result, daemon=True, context=copy_context()).start()
    return future


@contextmanager
def interrupt_on_timeout(monitor: HeartbeatMonitor, function: Callable) -> Iterator[None]:
    """Raise in the main thread if `monitor` times out during a call of `function`.

    A signal cannot interrupt another thread, or native code. If `may_exit_process` is set, an env
    that ignores the signal ends the process with status 1.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread_id, may_exit = threading.get_ident(), may_exit_process.get()

    def get_timeout_message(frame: FrameType | None) -> str | None:
        callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
        cause = monitor.check_timeout()
        return f"the env {cause}" if cause and function.__code__ in callers else None

    def handle_signal(_: int, frame: FrameType | None) -> None:
        if message := get_timeout_message(frame):
            raise HeartbeatTimeoutError(message)

    def run_watchdog() -> None:
        signal_count = 0
        while not stop_event.wait(_WATCHDOG_INTERVAL_SECONDS):
            message = get_timeout_message(sys._current_frames()[main_thread_id])
            signal_count = signal_count + 1 if message else 0
            if may_exit and signal_count > _MAX_IGNORED_SIGNALS:
                os.write(2, f"asyncrl: {message}, and cannot be interrupted\n".encode())
                os._exit(1)
            if message:
                signal.pthread_kill(main_thread_id, signal.SIGURG)

    stop_event, watchdog = threading.Event(), threading.Thread(target=run_watchdog, daemon=True)
    previous_handler = signal.signal(signal.SIGURG, handle_signal)
    watchdog.start()
    try:
        yield
    finally:
        stop_event.set()
        watchdog.join()
        signal.signal(signal.SIGURG, previous_handler)
