"""The wandb writer, with the real client offline."""

import logging
import os
import subprocess
from pathlib import Path

import pytest
from helpers import (
    EVERY_BATCH,
    corrupt_all_but_oldest_checkpoint,
    fit_small_run,
    read_log,
    read_metrics,
    run_command,
)
from toy_envs import CounterEnv
from wandb_records import decode_items, iterate_wandb_records, read_wandb_history

import asyncrl
from asyncrl.loggers import writer_manager

SECRET = "Zq7madeUp41x"


def get_steps(records):
    return [record["steps"] for record in records]


def test_one_wandb_run_gets_every_record_across_resume_from_older_checkpoint():
    names = {"wandb": "lab", "wandb_entity": "us", "wandb_group": "g", "wandb_tags": ["a", "b"]}
    fit_small_run(CounterEnv, steps=160, **names, **EVERY_BATCH)
    corrupt_all_but_oldest_checkpoint()
    asyncrl.fit(run_dir="run", steps=192)

    first, second = iterate_wandb_records("run")
    assert (first.run_id, first.project, first.entity) == (second.run_id, "lab", "us")
    assert (first.run_group, list(first.tags), first.display_name) == ("g", ["a", "b"], "run")
    assert second.resume  # without it, `wandb sync` replaces the first session's rows
    history = read_wandb_history()
    assert get_steps(history) == [32, 64, 96, 128, 160, 128, 160, 192]
    assert [record["_step"] for record in history] == list(range(8))  # the server drops a decrease
    assert history[-1]["return_mean"] == history[-1]["return_by_seconds"] == 3
    axes = {m.name or m.glob_name: m.step_metric for m in iterate_wandb_records("metric")}
    assert (axes["*"], axes["return_by_seconds"]) == ("steps", "seconds")
    assert any(decode_items(c.update).get("envs") == 4 for c in iterate_wandb_records("config"))
    assert any("cpu_seconds" in decode_items(s.update) for s in iterate_wandb_records("summary"))


@pytest.mark.slow
def test_missing_login_falls_back_to_offline_with_one_warning(monkeypatch, tmp_path):
    for name in "WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    flags = "--env CartPole-v1 --run-dir run --mode serial --steps 1 --wandb x"
    status, output = run_command("train", flags)
    (line,) = [line for line in output.splitlines() if "wandb" in line]
    assert (status, "no login, so it records offline" in line) == (0, True)
    assert get_steps(read_wandb_history()) == get_steps(read_metrics("run"))


@pytest.mark.parametrize(
    ("client_source", "timeout_seconds", "warning"),
    [
        ("import time\ntime.sleep(600)", 1, "Stopped waiting for wandb"),
        ("raise OSError('no route')", 60, "wandb raised OSError: no route"),
    ],
)
def test_client_that_blocks_or_raises_causes_one_warning(
    client_source, timeout_seconds, warning, monkeypatch, capsys
):
    Path("wandb.py").write_text(client_source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(writer_manager, "_CLOSE_TIMEOUT_SECONDS", timeout_seconds)
    assert fit_small_run(CounterEnv, steps=96, wandb="lab", **EVERY_BATCH).stopped_by == "steps"
    assert get_steps(read_metrics("run")) == [32, 64, 96]
    assert capsys.readouterr().out.count(warning) == 1


def test_run_id_and_sweep_id_of_sweep_agent_are_used(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "assigned")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    fit_small_run(CounterEnv, steps=32, wandb="lab")
    (record,) = iterate_wandb_records("run")
    assert (record.run_id, record.sweep_id, len(read_wandb_history())) == ("assigned", "sweep", 1)


def test_active_run_of_caller_is_used_and_left_open():
    import wandb

    try:
        with wandb.init(project="lab", config={"lr": 0.02}, settings={"console": "off"}) as active:
            fit_small_run(CounterEnv, steps=64, wandb="other", **active.config, **EVERY_BATCH)
            active.log({"steps": 1000})
    finally:
        wandb.teardown()
    assert get_steps(read_wandb_history(".")) == [32, 64, 1000]
    assert not Path("run/wandb").exists()


def make_remote_env(**credentials):
    return CounterEnv()


def find_files_with_secret(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in paths)
    return [path for path in paths if SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_no_byte_of_offline_run_contains_secret(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NAME", f"train token={SECRET}")
    for arguments in "init -q", f"remote add origin https://{SECRET}4:x@git.invalid/repository":
        subprocess.run(["git", *arguments.split()], check=True)
    flags = (
        f"--env test_wandb_writer:make_remote_env --env-kwargs token={SECRET} size=3 "
        f"server={{'login':{{'password':'{SECRET}2'}}}} url=https://me:{SECRET}3@host.invalid "
        f"--wandb lab --wandb-tags {SECRET} --run-dir run --mode serial --device cpu --steps 1"
    )
    status, output = run_command("train", flags)
    assert status == 0, output
    assert find_files_with_secret("run/wandb") == []
    expected = {"server": {"login": {"password": "***"}}, "url": "https://***@host.invalid"}
    configs = [decode_items(config.update) for config in iterate_wandb_records("config")]
    assert expected | {"token": "***", "size": 3} in [c.get("env_kwargs") for c in configs]
    assert any("token=***" in record.args for record in iterate_wandb_records("environment"))


@pytest.mark.slow
def test_secret_in_run_directory_name_is_not_recorded():
    options = {"env_kwargs": {"token": SECRET}, "run_dir": f"token={SECRET}"}
    run = fit_small_run(make_remote_env, steps=32, wandb="lab", **options)
    assert {path.suffix for path in find_files_with_secret(run.dir / "wandb")} <= {".log"}  # local


def test_output_that_caller_run_would_capture_has_no_secret(capsys):
    def log_secret(record):
        logging.getLogger("asyncrl").warning("%s is refused", SECRET, extra={"details": SECRET})

    fit_small_run(make_remote_env, env_kwargs={"token": SECRET}, steps=32, callback=log_secret)
    assert "*** is refused" in capsys.readouterr().out
    assert SECRET not in read_log()
