"""The commands' output and exit statuses, with real processes and real signals."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from helpers import (
    ASYNC_FLAGS,
    CARTPOLE_FLAGS,
    FAULT_INJECTION_FLAGS,
    SYNC_FLAGS,
    list_session_processes,
    load_learner_state,
    mark_slow,
    read_metrics,
    run_command,
    start_command,
    wait_for_exit,
    wait_for_training,
    wait_until,
)


@pytest.fixture
def default_sighup_in_subprocesses():
    """A subprocess inherits an ignored SIGHUP, as under nohup, but `exec` resets a handler."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if is_ignored:
        signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    if is_ignored:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize("mode", ["serial", mark_slow("auto")])
def test_evaluate_reads_run_of_train(mode):
    status, output = run_command("train", f"{CARTPOLE_FLAGS} --steps 2048 --mode {mode}")
    assert status == 0
    assert "python -m asyncrl.evaluate run" in output
    assert "\x1b" not in output
    status, output = run_command("evaluate", "run --episodes 70 --json")
    result = json.loads(output)
    assert (status, result["episodes"]) == (0, 70)
    assert result["return_mean"] == result["length_mean"] > 8


@pytest.mark.parametrize(
    ("command", "flags", "hint"),
    [
        ("train", "--env CartPole-v1 --step 5", "--steps"),
        mark_slow("train", "--env CartPole-v2", "CartPole-v1"),
        ("train", "--env CartPole-v1 --env-kwargs invalid", "KEY=VALUE"),
        mark_slow("train", "", "--env dmlab_like"),
        mark_slow("evaluate", "missing", "not a run directory"),
    ],
)
def test_invalid_options_exit_with_2_and_create_no_files(command, flags, hint):
    status, output = run_command(command, flags)
    assert (status, hint in output, "Traceback" in output) == (2, True, False)
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("default_sighup_in_subprocesses")
@pytest.mark.parametrize(
    ("mode_flags", "signal_number"),
    [
        (SYNC_FLAGS, signal.SIGINT),
        mark_slow(SYNC_FLAGS, signal.SIGTERM),
        mark_slow(ASYNC_FLAGS, signal.SIGINT),
        mark_slow(ASYNC_FLAGS, signal.SIGTERM),
        ("--mode serial", signal.SIGHUP),
    ],
)
def test_stop_signal_saves_run_and_exits_cleanly(mode_flags, signal_number):
    with start_command("train", f"{CARTPOLE_FLAGS} {mode_flags}") as process:
        wait_for_training()
        # A scheduler signals every process; a terminal signals only the root.
        for member in list_session_processes(process):
            member.send_signal(signal_number)
        status, output = wait_for_exit(process)
    assert (status, "Traceback" in output) == (0, False)
    assert load_learner_state()["steps"] == read_metrics("run")[-1]["steps"] > 0


@pytest.mark.parametrize("mode_flags", ["", mark_slow(SYNC_FLAGS), mark_slow(ASYNC_FLAGS)])
def test_sigint_during_startup_exits_cleanly(mode_flags):
    with start_command("train", f"{CARTPOLE_FLAGS} {mode_flags}") as process:
        if mode_flags:  # while the workers start
            wait_until(lambda: len(list_session_processes(process)) > 2)
        else:  # while the root process imports torch
            wait_until(lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text())
        os.killpg(process.pid, signal.SIGINT)
        status, output = wait_for_exit(process)
    assert (status, "Traceback" in output) == (0, False)


@pytest.mark.slow
def test_run_finishes_when_stdout_is_closed():
    with start_command("train", f"{CARTPOLE_FLAGS} --mode serial --steps 2048") as process:
        process.stdout.close()
        assert process.wait(120) == 0
    assert load_learner_state()["steps"] == 2048


@pytest.mark.slow
def test_second_sigint_interrupts_hung_env():
    flags = f"{FAULT_INJECTION_FLAGS} --mode serial --env-kwargs fault=hang"
    with start_command("train", flags) as process:
        wait_until(Path("hanging").exists)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        assert wait_for_exit(process)[0] == 0
