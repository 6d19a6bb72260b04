"""Runs a sweep's trials as subprocesses on this machine."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrl.results.sweep.trial import Trial

type TrialResults = Generator[tuple[Trial, str | None]]
"""Each trial as it exits, with its error message or None. Closing it stops the running trials."""

_POLL_INTERVAL_SECONDS = 0.05


def run_locally(trials: Sequence[Trial], core_sets: Sequence[set[int] | None]) -> TrialResults:
    """Run `trials` in order, one at a time on each of `core_sets`."""
    pending = deque(trials)
    running: dict[int, tuple[Trial, subprocess.Popen]] = {}
    try:
        while pending or running:
            for slot, cores in enumerate(core_sets):
                if slot in running and running[slot][1].poll() is not None:
                    trial, process = running.pop(slot)
                    yield trial, trial.read_error_message(process.returncode)
                if slot not in running and pending:
                    running[slot] = pending[0], start_trial(pending.popleft(), cores)
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        _stop_processes([process for _, process in running.values()])


def partition_cores(partition_count: int, core_count: int) -> list[set[int] | None]:
    """Return equally sized core sets, so that trials' times are comparable. None means unpinned."""
    if partition_count == 1 or not hasattr(os, "sched_getaffinity"):
        return [None] * partition_count
    cores, size = cycle(sorted(os.sched_getaffinity(0))), max(1, core_count // partition_count)
    return [set(islice(cores, size)) for _ in range(partition_count)]


def start_trial(trial: Trial, cores: set[int] | None = None) -> subprocess.Popen:
    # In this process group it would receive both Ctrl-C and SIGTERM, which forces an exit.
    with trial.log_file.open("w") as log:
        process = subprocess.Popen(
            trial.build_command(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
    if cores:
        os.sched_setaffinity(process.pid, cores)
    return process


def _stop_processes(processes: list[subprocess.Popen]) -> None:
    """SIGTERM makes each save a checkpoint. Another Ctrl-C repeats it, in case an env hangs."""
    while any(process.poll() is None for process in processes):
        with suppress(KeyboardInterrupt):
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()
