"""Measures elapsed time without the intervals in which the process was suspended."""

import resource
import sys
import threading
import time

_TICK_SECONDS = 0.2
_MAX_TICK_SECONDS = 1.0  # a shorter gap between ticks is attributed to scheduling


class Stopwatch:
    """Starts when it is created. Ctrl-Z, SIGSTOP and a frozen container all pause it.

    A thread ticks periodically. A late tick means either that the process was suspended, or that
    another thread held the GIL, which does count.
    """

    def __init__(self) -> None:
        self._total_seconds, self._last_tick_time = 0.0, time.monotonic()
        self._ticked, self._closed = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._tick_periodically, daemon=True)
        self._thread.start()

    def __enter__(self) -> Stopwatch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def elapsed_seconds(self) -> float:
        with self._ticked:
            while not self._closed.is_set():
                if (gap := time.monotonic() - self._last_tick_time) <= _TICK_SECONDS:
                    return self._total_seconds + gap
                self._ticked.wait(_TICK_SECONDS)  # the overdue tick decides how much of it counts
            return self._total_seconds

    def close(self) -> None:
        """Stop the thread. `elapsed_seconds` is constant from then on."""
        self._closed.set()
        self._thread.join()

    def _tick_periodically(self) -> None:
        is_closed, last_wait_seconds = False, _estimate_gil_wait_seconds()
        while not is_closed:
            is_closed = self._closed.wait(self._last_tick_time + _TICK_SECONDS - time.monotonic())
            with self._ticked:
                now, wait_seconds = time.monotonic(), _estimate_gil_wait_seconds()
                if (gap := now - self._last_tick_time) > _MAX_TICK_SECONDS:
                    gap = min(gap, _TICK_SECONDS + wait_seconds - last_wait_seconds)
                self._total_seconds += gap
                self._last_tick_time, last_wait_seconds = now, wait_seconds
                self._ticked.notify_all()


def _estimate_gil_wait_seconds() -> float:
    """Return an upper estimate of the total time for which this thread has waited for the GIL.

    A waiting thread wakes once per switch interval, or later under load; a suspended one never.
    """
    if sys.platform != "linux":  # no counter per thread; a call that holds the GIL usually computes
        return time.process_time()
    return 2 * sys.getswitchinterval() * resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
