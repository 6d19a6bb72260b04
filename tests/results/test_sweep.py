"""scripts/sweep.py, on this machine and on a mock of Slurm."""

import csv
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from helpers import list_session_processes, read_metrics, wait_for_exit, wait_until
from rich.console import Console
from toy_runs import train_run, write_fake_run

import asyncrl
from asyncrl.results.sweep.grid import read_sweep, validate_trials
from asyncrl.results.sweep.local_executor import partition_cores, run_locally
from asyncrl.results.sweep.report import (
    build_summary_table,
    validate_sweep_directory,
    write_curves,
    write_results,
)
from asyncrl.results.sweep.slurm_executor import create_executor, run_on_slurm

SCRIPT_PATH = Path(__file__).parents[2] / "scripts" / "sweep.py"
BASE_TOML = 'mode = "serial"\ndevice = "cpu"\nenvs = 4\nrollout = 8\nhidden = [8]\n'

MOCK_SBATCH = """#!/bin/bash
cp "$1" submitted.sh
last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
export SLURM_ARRAY_JOB_ID=7 SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0
for task in $(seq 0 $last); do SLURM_ARRAY_TASK_ID=$task bash "$1"; done > slurm.log 2>&1 &
echo Submitted batch job 7
"""
MOCK_SRUN = '#!/bin/bash\nwhile [[ ! -x $1 ]]; do shift; done\nexec "$@"\n'


@pytest.fixture
def start_sweep():
    """Yield a function that starts the script in a new session, which is killed after the test."""
    processes = []

    def start_script(text, *flags):
        Path("grid.toml").write_text(BASE_TOML + text)
        command = [sys.executable, SCRIPT_PATH, "grid.toml", "--out", "out", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(psutil.Popen(command, start_new_session=True, **pipes))
        return processes[-1]

    yield start_script
    for process in processes:
        for member in list_session_processes(process):
            member.kill()


def load_trials(text):
    Path("grid.toml").write_text(text)
    trials, _ = read_sweep(Path("grid.toml"), Path("out"))
    validate_trials(trials, core_count=1, is_remote=False)
    return trials


def read_results():
    with Path("out/results.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_sweep_continues_after_failed_trial_and_skips_finished_trial(start_sweep):
    text = 'env = "toy_envs:FaultInjectionEnv"\nsteps = 448\n'
    text += '[grid]\nenv_kwargs.fault = ["raise", "none"]'
    status, output = wait_for_exit(start_sweep(text, "--parallel", "2"))
    assert (status, "1 of 2 runs failed" in output) == (1, True), output
    assert "failed    fault=raise: ZeroDivisionError: the env's own message" in output
    failed, finished = read_results()
    assert (failed["status"], finished["status"]) == ("failed", "finished")
    assert (finished["env_kwargs.fault"], finished["steps"]) == ("none", "448")
    assert min(float(finished[name]) for name in ("return_mean", "cpu_seconds", "seconds")) > 0
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    last_row = ",".join(finished[name] for name in ("run", "steps", "seconds", "return_mean"))
    assert Path("out/curves.csv").read_text().splitlines()[-1] == last_row

    records = read_metrics("out/fault=none")
    status, output = wait_for_exit(start_sweep(text.replace('"raise", ', "")))
    assert (status, "0 of 1 runs pending" in output, read_results()) == (0, True, [finished])
    assert read_metrics("out/fault=none") == records


@pytest.mark.slow
def test_sweep_checkpoints_trial_on_sigint_and_resumes_it(start_sweep):
    process = start_sweep('env = "CartPole-v1"\nsteps = 1e9\n[grid]\nseed = [0, 1]')
    wait_until(lambda: Path("out/seed=0/metrics.jsonl").exists() and read_metrics("out/seed=0"))
    os.killpg(process.pid, signal.SIGINT)
    status, output = wait_for_exit(process)
    assert (status, "to resume" in output, "Traceback" in output) == (1, True, False)
    assert not Path("out/seed=1").exists()

    records = read_metrics("out/seed=0")
    steps = records[-1]["steps"] + 64
    process = start_sweep(f'env = "CartPole-v1"\nsteps = {steps}\n[grid]\nseed = [0]')
    assert wait_for_exit(process)[0] == 0
    assert read_metrics("out/seed=0")[: len(records)] == records
    assert read_results()[0]["steps"] == str(steps)


def test_run_locally_reports_why_each_trial_failed():
    expected_errors = {
        "echo first; echo last; exit 1": "last",
        "exit 3": "exit status 3",
        "kill -9 $$": "killed by signal 9",
        "exit 0": "exited before it met a stop condition",
        """echo '{"stopped_by": "steps"}' > out/seed=4/summary.json""": None,
    }
    trials = load_trials('env = "CartPole-v1"\n[grid]\nseed = [0, 1, 2, 3, 4]')
    for trial, script in zip(trials, expected_errors, strict=True):
        trial.write_options()
        trial.directory.mkdir()
        trial.build_command = ["sh", "-c", script].copy
    errors = dict(run_locally(trials, [None, None]))
    assert [errors[trial] for trial in trials] == list(expected_errors.values())


def install_mock_slurm(monkeypatch, **commands):
    defaults = {"srun": MOCK_SRUN, "sacct": "#!/bin/sh\necho 'JobID|State'"}
    for name, text in (defaults | commands).items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)


def test_run_on_slurm_reports_failed_job_and_cancels_others_on_close(monkeypatch):
    install_mock_slurm(
        monkeypatch,
        sbatch="#!/bin/sh\necho Submitted batch job 8",
        sacct="#!/bin/sh\nprintf 'JobID|State\\n8_0|FAILED\\n8_1|RUNNING'",
        scancel='#!/bin/sh\necho "$1" >> canceled',
    )
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)
    with pytest.raises(asyncrl.OptionError, match="partiton"):
        create_executor(Path("out"), {"partiton": "a"}, None)
    trials = load_trials('env = "CartPole-v1"\n[grid]\nseed = [0, 1]')
    with closing(run_on_slurm(trials, create_executor(Path("out"), {}, None))) as results:
        trial, error = next(results)
    assert (trial, "8_0 ended as FAILED" in error) == (trials[0], True)
    assert Path("canceled").read_text() == "8_1\n"


@pytest.mark.slow
def test_sweep_submits_slurm_job_array(start_sweep, monkeypatch):
    install_mock_slurm(monkeypatch, sbatch=MOCK_SBATCH)
    text = 'env = "CartPole-v1"\nsteps = 32\n[grid]\nseed = [0, 1]\n[slurm]\npartition = "short"'
    status, output = wait_for_exit(start_sweep(text, "--slurm", "--parallel", "1"))
    assert status == 0, output
    assert [row["status"] for row in read_results()] == ["finished"] * 2
    submitted = Path("submitted.sh").read_text()
    assert "--array=0-1%1" in submitted and "--partition=short" in submitted


def test_started_trial_accepts_only_changed_stop_conditions():
    text = 'env = "CartPole-v1"\nseconds = {}\nlr = {}\n[grid]\nseed = [0]'
    (trial,) = load_trials(text.format(10, 0.1))
    trial.write_options()
    train_run("CartPole-v1", run_dir=trial.directory)
    (trial.directory / "summary.json").write_text('{"stopped_by": "seconds"}')
    trial.write_options()
    assert trial.is_finished
    with pytest.raises(asyncrl.OptionError, match="started with a different lr"):
        load_trials(text.format(10, 0.2))
    (trial,) = load_trials(text.format(30, 0.1))
    trial.write_options()
    assert not trial.is_finished
    assert float(trial.build_command()[-1]) == 30 - read_metrics(trial.directory)[-1]["seconds"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"needs \[cases\], or a \[grid\]"),
        ("cases = 1", "cases must be a table"),
        ("[cases]\nfast = 1", "fast must be a table"),
        ("[cases.fast]\nsead = 1", "did you mean 'seed'"),
        ('[cases.fast]\nrun_dir = "a"', "use --out"),
        ("[grid]\nlr = [1]\n[cases.fast]\nlr = 2", r"lr is set in both .* \[cases.fast\]"),
        ("[grid]\ncase = [1]", r"use \[cases.NAME\]"),
        ("[grid", "grid.toml: "),
        ("[grid]\nlr = 0.1", "must be a non-empty list"),
        ("[grid]\nlr = [0.1, 0.1]", "duplicate value"),
        ("[grid]\nlr = [0.1, -1]", "lr must be zero or more"),
        ("[grid]\nsead = [1]", "did you mean 'seed'"),
        ("[grid]\nminibatch = [256, 100]", "minibatch=100: --minibatch 100 must divide"),
        ("[grid]\nenv_kwargs.nope = [1]", "nope"),
        ('[grid]\nrun-dir = ["a"]', "use --out"),
    ],
)
def test_sweep_rejects_invalid_file(text, message):
    with pytest.raises(asyncrl.OptionError, match=message):
        load_trials(f'env = "CartPole-v1"\n{text}')


def test_cases_multiply_grid_and_override_base_options():
    cases = "[cases.default]\n[cases.large]\nenvs = 8\nminibatch = 64"
    trials = load_trials(f'env = "CartPole-v1"\nenvs = 4\n[grid]\nseed = [0, 1]\n{cases}')
    case_options = {"default": {"envs": 4}, "large": {"envs": 8, "minibatch": 64}}
    assert {trial.name: trial.options for trial in trials} == {
        f"case={case},seed={seed}": {"env": "CartPole-v1", "seed": seed} | overrides
        for seed in (0, 1)
        for case, overrides in case_options.items()
    }


def test_swept_strings_are_escaped_in_paths_csv_and_table():
    strings = ["=1+1", "[red]x[/]", "../a", ".. a", "a" * 300]
    trials = load_trials(
        f'env = "toy_envs:FaultInjectionEnv"\n[grid]\nseed = [0, 1]\nenv_kwargs.fault = {strings}'
    )
    for index, trial in enumerate(trials):
        trial.directory.mkdir(parents=True)
        summary = {"stopped_by": "steps", "return_mean": -index}
        (trial.directory / "summary.json").write_text(json.dumps(summary))
    assert len(list(Path("out").iterdir())) == 10
    write_results(Path("out/results.csv"), trials, {trials[5].name: "@SUM(A1)"})
    row = read_results()[5]
    cells = row["env_kwargs.fault"], row["error"], row["return_mean"]
    assert cells == ("'=1+1", "'@SUM(A1)", "-5")
    console = Console(width=80, record=True)
    console.print(build_summary_table(trials[:2] + trials[5:7]))
    last_row = console.export_text().split()[-9:]
    assert last_row == ["[red]x[/]", "2", "of", "2", "-3.5", "±", "3.54", "-", "-"]


def test_partition_cores_splits_allowed_cores_equally(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5, 9})
    assert partition_cores(2, core_count=5) == [{2, 3}, {4, 5}]
    assert partition_cores(6, core_count=5) == [{2}, {3}, {4}, {5}, {9}, {2}]


def test_million_runs_are_refused_within_memory_limit():
    axes = "".join(f"env_kwargs.axis{index} = {list(range(100))}\n" for index in range(3))
    Path("grid.toml").write_text(f'env = "CartPole-v1"\n[grid]\n{axes}')
    script = f"ulimit -v {2 * 10**9 // 1024}; exec {sys.executable} {SCRIPT_PATH} grid.toml"
    process = subprocess.run(script, shell=True, capture_output=True, text=True)
    message = "asyncrl: grid.toml: the sweep has 1,000,000 runs; the limit is 10,000\n"
    assert (process.returncode, process.stderr) == (2, message)


@pytest.mark.parametrize("name", ["results.csv", "curves.csv", "curves.png", "logs/seed=0.log"])
def test_only_files_of_earlier_sweep_may_be_replaced(name):
    (trial,) = load_trials('env = "CartPole-v1"\n[grid]\nseed = [0]')
    Path("out/logs").mkdir(parents=True)
    Path("out", name).touch()
    with pytest.raises(asyncrl.OptionError, match=f"{name} is not from a sweep"):
        validate_sweep_directory(Path("out"), [trial])
    trial.write_options()
    validate_sweep_directory(Path("out"), [trial])


def test_run_that_no_sweep_started_is_not_resumed():
    train_run("CartPole-v1", run_dir="out/seed=0")
    with pytest.raises(asyncrl.OptionError, match="seed=0 is not from a sweep"):
        load_trials('env = "CartPole-v1"\n[grid]\nseed = [0]')


def test_default_time_limit_is_total_over_sessions():
    (trial,) = load_trials('env = "CartPole-v1"\n[grid]\nseed = [0]')
    train_run("CartPole-v1", run_dir=trial.directory)
    assert float(trial.build_command()[-1]) == 540 - read_metrics(trial.directory)[-1]["seconds"]


def test_secrets_are_masked_in_names_reports_and_slurm_job_name():
    Path("grid.toml").write_text(
        'env = "CartPole-v1"\nenv_kwargs.server.password = "madeup0"\n'
        '[grid]\nenv_kwargs.token = ["madeup1", "madeup2"]\n[slurm]\njob_name = "job-madeup0"'
    )
    trials, slurm_settings = read_sweep(Path("grid.toml"), Path("out"))
    assert slurm_settings == {"job_name": "job-***"}
    assert [trial.options["env_kwargs"]["token"] for trial in trials] == ["madeup1", "madeup2"]
    trials[0].write_options()
    trials[0].log_file.write_text("OSError: madeup0 and madeup1 are refused")
    write_results(
        Path("out/results.csv"), trials, {trials[0].name: trials[0].read_error_message(1)}
    )
    assert "madeup" not in Path("out/results.csv").read_text()
    first, second = read_results()
    assert (first["env_kwargs.token"], second["env_kwargs.token"]) == ("*** #1", "*** #2")
    assert first["run"] != second["run"]


def test_report_skips_malformed_summary_and_records():
    (trial,) = load_trials('env = "CartPole-v1"\n[grid]\nseed = [0]')
    with (write_fake_run(trial.directory, [1]) / "metrics.jsonl").open("a") as file:
        file.write('{"seconds": 9, "return_mean": 9}\n')
    (trial.directory / "summary.json").write_text("[]")
    write_results(Path("out/results.csv"), [trial], {})
    write_curves(Path("out/curves.csv"), [trial])
    assert read_results()[0]["status"] == "unfinished"
    assert Path("out/curves.csv").read_text().splitlines()[1:] == ["seed=0,100,2,1"]
