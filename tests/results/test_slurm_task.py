"""Signals to a sweep's Slurm job. The test plays the scheduler, with mocks of its commands."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import list_session_processes, read_metrics, wait_for_exit, wait_until

from asyncrl.results.sweep.grid import read_sweep
from asyncrl.results.sweep.slurm_executor import create_executor
from asyncrl.results.sweep.slurm_task import TrialTask, get_cancel_file

pytestmark = pytest.mark.slow

MOCK_COMMANDS = {
    "sbatch": "echo Submitted batch job 7",
    "srun": "",
    "sacct": 'printf "JobID|State\\n7|$(cat state)"',
    "scontrol": 'echo "$@" >> requeued',
}
SWEEP_TOML = """
env = "CartPole-v1"
mode = "serial"
device = "cpu"
steps = 1e9
[grid]
seed = [0]
"""
MOCK_TRAIN = """
trap 'sleep 0.3; cat next_steps > steps; exit 0' USR2
touch started
while true; do sleep 0.05; done
"""


def create_mock_trial():
    """Saves the step count in the file next_steps when it is stopped. It needs no torch."""
    return SimpleNamespace(
        log_file=Path("log"),
        is_finished=False,
        build_command=["sh", "-c", MOCK_TRAIN].copy,
        read_saved_steps=lambda: int(Path("steps").read_text()),
    )


@pytest.fixture(autouse=True)
def _install_mock_slurm(monkeypatch):
    for name, text in MOCK_COMMANDS.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    for name, text in {"state": "RUNNING", "requeued": "", "steps": "0"}.items():
        Path(name).write_text(text)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)


def submit_trial(trial):
    """With a 1-minute limit, submitit counts every signal as a time limit."""
    return create_executor(Path("out"), {"time": 1}, None).submit(TrialTask(), trial)


@contextmanager
def start_job(job):
    command = [sys.executable, "-m", "submitit.core._submit", job.paths.folder]
    environment = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": job.job_id}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            for member in list_session_processes(process):
                member.kill()


def interrupt_mock_job(job, signal_number, saved_steps):
    Path("started").unlink(missing_ok=True)
    Path("next_steps").write_text(str(saved_steps))
    with start_job(job) as process:
        wait_until(Path("started").exists)
        process.send_signal(signal_number)
        wait_for_exit(process)
    assert Path("steps").read_text() == str(saved_steps)


def test_job_is_requeued_until_three_consecutive_jobs_save_no_new_steps():
    job = submit_trial(create_mock_trial())
    for saved_steps in 0, 1, 2, 2, 2:
        interrupt_mock_job(job, signal.SIGUSR2, saved_steps)
        assert not job.paths.result_pickle.exists()
    interrupt_mock_job(job, signal.SIGUSR2, saved_steps=2)
    assert Path("requeued").read_text() == "requeue 7\n" * 5
    assert "no new steps in 3 consecutive" in job.result()


@pytest.mark.parametrize("state", ["CANCELLED by 1000", "REQUEUED", "UNKNOWN"])
def test_job_that_was_canceled_or_already_requeued_is_only_saved(state):
    job = submit_trial(create_mock_trial())
    Path("state").write_text(state)
    if state == "UNKNOWN":  # a cluster without accounting, and Ctrl-C in the sweep
        get_cancel_file(job).touch()
    interrupt_mock_job(job, signal.SIGTERM, saved_steps=1)
    assert Path("requeued").read_text() == ""
    assert job.paths.result_pickle.exists() == (state != "REQUEUED")


def test_sigterm_to_every_process_saves_run_and_requeues_job():
    Path("grid.toml").write_text(SWEEP_TOML)
    (trial,), _ = read_sweep(Path("grid.toml"), Path("out"))
    trial.write_options()
    with start_job(submit_trial(trial)) as process:
        metrics_file = trial.directory / "metrics.jsonl"
        wait_until(lambda: metrics_file.exists() and read_metrics(trial.directory))
        for member in list_session_processes(process):
            member.terminate()
        wait_for_exit(process)
    assert trial.read_saved_steps() == read_metrics(trial.directory)[-1]["steps"]
    assert Path("requeued").read_text() == "requeue 7\n"
