"""The part of a sweep that runs in a Slurm job: one trial, which is saved and requeued."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import submitit

from asyncrl.results.sweep.local_executor import start_trial

if TYPE_CHECKING:
    from asyncrl.results.sweep.trial import Trial

_MAX_SESSIONS_WITHOUT_PROGRESS = 3
_SAVE_TIMEOUT_SECONDS = 60  # submitit asks for its signal 90 s before the time limit
_POLL_INTERVAL_SECONDS = 0.1
_REQUEUE_SIGNAL = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, _REQUEUE_SIGNAL}


class TrialTask(submitit.helpers.Checkpointable):
    """submitit stores this object when it requeues the job, and calls it again in the next one.

    Its own handlers would ignore SIGTERM, and would requeue the job before the run is saved.
    """

    def __init__(self) -> None:
        self._sessions_without_progress = 0

    def __call__(self, trial: Trial) -> str | None:
        """Train, and return the error message or None. If the job is requeued, exit instead."""
        with _record_signals() as received:
            start_steps, process = trial.read_saved_steps(), start_trial(trial)
            while process.poll() is None and not received:
                time.sleep(_POLL_INTERVAL_SECONDS)
            exit_status = _stop_training(process)
            # An exit status of 0 without a result means that the signal reached only `train`.
            if trial.is_finished or (exit_status and not received):
                return trial.read_error_message(0 if trial.is_finished else exit_status)
            has_progress = trial.read_saved_steps() > start_steps
            count = 0 if has_progress else self._sessions_without_progress + 1
            self._sessions_without_progress = count
            if count >= _MAX_SESSIONS_WITHOUT_PROGRESS:
                return f"saved no new steps in {count} consecutive Slurm jobs; raise [slurm] time"
            state = _get_job_state()
        if state.startswith("CANCELLED"):
            return "its Slurm job was canceled"
        if state in ("PENDING", "REQUEUED"):  # by Slurm, whose next job writes the result
            sys.exit(1)
        signal.raise_signal(_REQUEUE_SIGNAL)  # submitit's handler requeues the job, and exits
        return "its Slurm job could not be requeued"


def get_cancel_file(job: Any) -> Path:
    """Return the file that tells a job's task that its SIGTERM is from the sweep's `scancel`."""
    return job.paths.folder / f"{job.job_id}_canceled"


@contextmanager
def _record_signals() -> Iterator[list[int]]:
    received: list[int] = []
    handlers = {n: signal.signal(n, lambda n, _: received.append(n)) for n in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stop_training(process: subprocess.Popen) -> int:
    """Make `train` save a checkpoint, and return its exit status."""
    process.send_signal(signal.SIGUSR2)  # Slurm may have sent SIGTERM, and a second would force it
    try:
        return process.wait(_SAVE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:  # the run resumes from its previous checkpoint
        process.kill()
        return process.wait()


def _get_job_state() -> str:
    environment = submitit.JobEnvironment()
    job: Any = submitit.SlurmJob(environment.paths.folder, environment.job_id)
    if get_cancel_file(job).exists():
        return "CANCELLED"
    return job.watcher.get_state(job.job_id, mode="force").upper()
