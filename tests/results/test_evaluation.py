"""The `evaluate` command: its options, its output, and its response to signals."""

import json
import signal
from pathlib import Path

import pytest
from helpers import list_session_processes, run_command, start_command, wait_for_exit, wait_until
from toy_runs import train_run

import asyncrl
from asyncrl.evaluate import evaluate_run
from asyncrl.results.evaluation import evaluate

ENV_SOURCE = """
import os, pathlib, time, toy_envs

class PrintingEnv(toy_envs.CounterEnv):
    def step(self, action):
        if pathlib.Path("block").exists():
            pathlib.Path(f"blocked-{os.getpid()}").touch()
            time.sleep(600)
        print("env output")
        return super().step(action)
"""


@pytest.mark.parametrize(
    ("signal_number", "expected_status"),
    [(signal.SIGINT, 1), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)],
)
def test_evaluate_command_leaves_no_worker_after_signal(signal_number, expected_status):
    Path("blocking_env.py").write_text(ENV_SOURCE)
    train_run("blocking_env:PrintingEnv")
    Path("block").touch()
    with start_command("evaluate", "run --workers 2") as process:
        wait_until(lambda: len(list(Path().glob("blocked-*"))) == 2)
        assert len(list_session_processes(process)) == 3  # including the resource tracker
        process.send_signal(signal_number)
        assert wait_for_exit(process) == (expected_status, "")


def test_evaluate_command_prints_only_json_to_stdout(capsys, monkeypatch):
    Path("printing_env.py").write_text(ENV_SOURCE)
    monkeypatch.syspath_prepend(".")
    train_run("printing_env:PrintingEnv")
    capsys.readouterr()
    evaluate_run("run", episodes=1, checkpoint="best", json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["return_ci95"], result["video"]) == ([3], None, None)


def test_evaluate_command_prints_only_applicable_rows(capsys):
    train_run("toy_envs:CounterEnv")
    capsys.readouterr()
    evaluate_run("run", episodes=2, max_steps=2)
    assert capsys.readouterr().out.splitlines() == [
        "Mean return 2, with a 95% confidence interval of 2 to 2.",
        "  episodes    2, of 2 steps on average",
        "  truncated   2 of them, by --max-steps",
        "  returns     2 to 2, with a standard deviation of 0",
        "  checkpoint  after 32 steps of training",
        "  backend     gymnasium",
    ]


@pytest.mark.parametrize(
    "options", [{"episodes": 0}, {"seed": -1}, {"workers": 0}, {"checkpoint": "bets"}]
)
def test_evaluate_names_invalid_option(options):
    with pytest.raises(asyncrl.OptionError, match=next(iter(options))):
        evaluate("missing", **options)


def test_main_command_lists_and_suggests_subcommands():
    status, output = run_command("__main__", "--help")
    assert status == 0
    assert all(f"\n  {name} " in output for name in ("train", "evaluate", "plot", "export"))
    expected_output = "asyncrl: unknown command 'plto'; did you mean 'plot'?\n"
    assert run_command("__main__", "plto") == (2, expected_output)
