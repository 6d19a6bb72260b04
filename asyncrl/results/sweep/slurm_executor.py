"""Runs a sweep's trials as a Slurm job array, through submitit."""

import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit

from asyncrl.errors import OptionError, RunError
from asyncrl.results.sweep.local_executor import TrialResults
from asyncrl.results.sweep.slurm_task import TrialTask, get_cancel_file
from asyncrl.results.sweep.trial import Trial

_DEFAULT_SETTINGS = {"job_name": "asyncrl", "time": 60, "cpus_per_task": 4}
_POLL_INTERVAL_SECONDS = 0.5  # submitit checks result files, and rate-limits its sacct calls


def create_executor(sweep_directory: Path, settings: dict[str, Any], max_jobs: int | None) -> Any:
    """Return a submitit executor with `settings` that runs at most `max_jobs` jobs at a time."""
    if not all(map(shutil.which, ("sbatch", "srun"))):
        raise OptionError("--slurm needs Slurm's sbatch and srun, which are not on the PATH")
    # `TrialTask` decides when a job is no longer requeued.
    executor = submitit.SlurmExecutor(sweep_directory / "logs/slurm", max_num_timeout=sys.maxsize)
    parallelism = {"array_parallelism": max_jobs} if max_jobs else {}
    try:
        executor.update_parameters(**_DEFAULT_SETTINGS | settings | parallelism)
    except (ValueError, TypeError, AssertionError) as error:
        raise OptionError(f"in [slurm]: {str(error).splitlines()[0]}") from None
    return executor


def run_on_slurm(trials: Sequence[Trial], executor: Any) -> TrialResults:
    try:
        jobs = dict(enumerate(executor.map_array(TrialTask(), trials))) if trials else {}
    except submitit.core.utils.FailedJobError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise RunError(f"Slurm rejected the jobs: {last_line}") from None
    try:
        while jobs:
            for index in [index for index, job in jobs.items() if _has_ended(job)]:
                yield trials[index], _get_error_message(jobs.pop(index))
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        for job in jobs.values():
            get_cancel_file(job).touch()
            job.cancel(check=False)


def _has_ended(job: Any) -> bool:
    """A job that is saving its run after a time limit has the state TIMEOUT until it requeues."""
    return job.done() and not (job.exception() and not job.done(force_check=True))


def _get_error_message(job: Any) -> str | None:
    if job.exception():
        return f"Slurm job {job.job_id} ended as {job.state}; see {job.paths.stderr}"
    return job.result()
