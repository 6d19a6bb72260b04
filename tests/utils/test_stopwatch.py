"""Each test compares a stopwatch with the wall clock, so the machine's load does not affect it."""

import ctypes
import signal
import subprocess
import sys
import time

import pytest

from asyncrl.utils.stopwatch import Stopwatch

MEASURE_SUSPENSION = """
import os, signal, time
from asyncrl.utils.stopwatch import Stopwatch
start_time, stopwatch = time.monotonic(), Stopwatch()
print(flush=True)
input()
print(-stopwatch.elapsed_seconds + time.monotonic() - start_time)
"""


@pytest.mark.slow
def test_suspension_does_not_count():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MEASURE_SUSPENSION], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        assert float(process.communicate(b"\n")[0]) > 1.5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a context switch counter per thread")
def test_call_that_holds_gil_counts():
    with Stopwatch() as stopwatch:
        ctypes.PyDLL(None).sleep(2)
        assert stopwatch.elapsed_seconds >= 2


def test_closed_stopwatch_is_constant():
    with Stopwatch() as stopwatch:
        time.sleep(0.05)
    assert stopwatch.elapsed_seconds == stopwatch.elapsed_seconds >= 0.05
