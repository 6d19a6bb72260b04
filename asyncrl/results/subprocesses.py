"""Runs Python in a subprocess that has a timeout, and that leaves no process and no file."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from asyncrl.parallel.signals import SignalHandler
from asyncrl.utils.stopwatch import Stopwatch

_POLL_INTERVAL_SECONDS = 0.1
_KILL_TIMEOUT_SECONDS = 5  # a process that hangs in a driver call may never exit
_ERROR_LINE = re.compile(r"(asyncrl|[\w.]*(Error|Exception)): ")


class ProcessResult(NamedTuple):
    directory: Path  # the working directory
    output: str  # stdout and stderr
    error: str | None  # None if the exit status was 0


@contextmanager
def run_python(
    arguments: Sequence[str],
    timeout_seconds: float,
    should_stop: Callable[[Path], bool] = lambda directory: False,
) -> Iterator[ProcessResult]:
    """Run Python with this process's `sys.path` in a temporary directory, and yield the result.

    The directory is deleted when the context exits. A stop signal kills the subprocess and raises
    `KeyboardInterrupt`, and cannot interrupt the cleanup.

    Args:
        arguments: The interpreter's arguments.
        timeout_seconds: The time after which the subprocess and its descendants are killed.
        should_stop: Is polled with the directory. Once it is true, the subprocess receives SIGTERM.
    """
    with SignalHandler() as signals, TemporaryDirectory(prefix="asyncrl-") as name:
        directory = Path(name)
        output_file, is_stopping = directory / "output.txt", False
        with _start_session(arguments, directory, output_file) as process, Stopwatch() as watch:
            while process.poll() is None and watch.elapsed_seconds < timeout_seconds:
                signals.check_interrupt()
                if not is_stopping and (is_stopping := should_stop(directory)):
                    process.terminate()
                time.sleep(_POLL_INTERVAL_SECONDS)
            exit_status = process.poll()
        output = output_file.read_text(errors="replace").strip()
        yield ProcessResult(directory, output, _format_error(exit_status, output, timeout_seconds))
    signals.check_interrupt()


def run_command(command: Sequence[str], timeout_seconds: float) -> subprocess.CompletedProcess[str]:
    """Capture text as `subprocess.run` does, with a timeout that excludes suspended time."""
    pipe = subprocess.PIPE
    with (
        Stopwatch() as watch,
        subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process,
    ):
        try:
            while watch.elapsed_seconds < timeout_seconds:
                with suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=_POLL_INTERVAL_SECONDS)
                    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
            raise subprocess.TimeoutExpired(command, timeout_seconds)
        finally:
            process.kill()


def kill_session(session_id: int) -> None:
    """Kill all processes of a session that this process started, and wait for their exits."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while (members := list_session_processes(session_id)) and time.monotonic() < deadline:
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        time.sleep(_POLL_INTERVAL_SECONDS)


def list_session_processes(session_id: int) -> list[psutil.Process]:
    """Return a session's live processes, including orphans and workers in their own groups."""
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


@contextmanager
def _start_session(
    arguments: Sequence[str], directory: Path, output_file: Path
) -> Iterator[subprocess.Popen]:
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": import_path, "PYTHONUNBUFFERED": "1"}
    environment |= {"TMPDIR": str(directory), "NO_COLOR": "1", "TTY_COMPATIBLE": "0"}
    with output_file.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=file, stderr=file,
            cwd=directory, env=environment, start_new_session=True,
        )  # fmt: skip
    try:
        yield process
    finally:
        kill_session(process.pid)
        process.poll()  # reaps it


def _format_error(exit_status: int | None, output: str, timeout_seconds: float) -> str | None:
    if exit_status is None:
        return f"timed out after {timeout_seconds:g} s"
    if exit_status < 0:
        return f"was killed by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    if exit_status > 0:
        lines = output.splitlines()  # torch's CUDA errors end with several lines of advice
        causes = [line for line in lines if _ERROR_LINE.match(line)] or lines
        return ": ".join([f"exit status {exit_status}", *causes[-1:]])
    return None
