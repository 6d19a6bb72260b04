"""Defers the signals that stop a run to a `KeyboardInterrupt` at a safe point."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

# Batch schedulers send these before a job's time limit.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS)

_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)


@contextmanager
def block_signals(numbers: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread, and permanently in the processes that it starts in the body."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class SignalHandler:
    """Inside this context manager, a stop signal takes effect at the next `check_interrupt`.

    If the caller has its own handler for one of `WARNING_SIGNALS`, as in a submitit job, that is
    called instead. It may raise to stop the run.
    """

    def __init__(self) -> None:
        self._is_stop_requested = self._is_first_interrupt_received = False
        self._may_force = False
        self._deferred_calls: list[Callable[[], object]] = []

    def __enter__(self) -> SignalHandler:
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = list(filter(_can_handle_signal, STOP_SIGNALS)) if is_main_thread else []
        self._previous_handlers = {n: signal.getsignal(n) for n in numbers}
        for number in numbers:
            signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._call_deferred_handlers()

    def check_interrupt(self) -> None:
        self._call_deferred_handlers()
        if self._is_stop_requested:
            raise KeyboardInterrupt

    @contextmanager
    def allow_forced_interrupt(self) -> Iterator[None]:
        """Let a second signal raise immediately, because a hung env never reaches a safe point."""
        self._may_force = True
        try:
            yield
        finally:
            self._may_force = False

    def _call_deferred_handlers(self) -> None:
        while self._deferred_calls:
            self._deferred_calls.pop(0)()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if number in WARNING_SIGNALS:  # never forced: the kernel repeats SIGXCPU every second
            handler = self._previous_handlers[signal.Signals(number)]
            if callable(handler) and handler is not signal.default_int_handler:
                self._deferred_calls.append(partial(handler, number, frame))
                return
        elif not self._is_first_interrupt_received:
            self._is_first_interrupt_received = True
        elif self._may_force:
            self._may_force = False
            raise KeyboardInterrupt
        self._is_stop_requested = True


def _can_handle_signal(number: int) -> bool:
    """Keep native handlers, and ignored signals such as nohup's. Background jobs ignore SIGINT."""
    handler = signal.getsignal(number)
    if number in WARNING_SIGNALS and handler == signal.SIG_DFL:
        # `getsignal` does not see a handler that `faulthandler` or a JVM installed after startup.
        return not _get_native_handler(number)
    is_ignored = handler == signal.SIG_IGN and number not in (signal.SIGINT, signal.SIGTERM)
    return handler is not None and not is_ignored
