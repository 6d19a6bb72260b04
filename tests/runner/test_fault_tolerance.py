"""Failures of envs and workers during a run, with real processes and real signals."""

import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest
from helpers import (
    ASYNC_FLAGS,
    CARTPOLE_FLAGS,
    FAULT_INJECTION_FLAGS,
    SYNC_FLAGS,
    fit_small_run,
    list_workers,
    load_learner_state,
    mark_slow,
    read_log,
    read_metrics,
    run_command,
    start_command,
    wait_for_exit,
    wait_for_training,
)
from toy_envs import CounterEnv, FaultInjectionEnv

import asyncrl

pytestmark = pytest.mark.usefixtures("short_log_interval")


def assert_episodes_intact(length):
    """Fail if a chunk joined two envs' steps, or a failed env's return carried over."""
    assert set(load_learner_state()["recent_returns"]) == {length}
    steps = [record["steps"] for record in read_metrics("run")]
    assert steps == sorted(steps)


@pytest.mark.parametrize(
    ("mode", "worker_count", "fault", "message"),
    [
        ("serial", 1, "raise", "the env group, which raised ZeroDivisionError: the env's own"),
        ("serial", 1, "hang", "the env was unresponsive for 2 s"),
        mark_slow("sync", 2, "raise", "which raised ZeroDivisionError: the env's own"),
        ("sync", 1, "segfault", "worker 0, which was killed by SIGSEGV"),
        mark_slow("sync", 2, "hang with the GIL", "which was unresponsive for 2 s"),
        mark_slow("async", 1, "raise", "rollout worker 0, which raised ZeroDivisionError"),
        ("async", 1, "hang", "rollout worker 0, which was unresponsive for 2 s"),
    ],
)
def test_single_fault_is_logged_counted_and_recovered(mode, worker_count, fault, message):
    env = partial(FaultInjectionEnv, fault, once=True)
    run = fit_small_run(env, mode=mode, workers=worker_count, steps=1600, stall_seconds=2)
    assert (run.stopped_by, run.restarts, read_metrics("run")[-1]["restarts"]) == ("steps", 1, 1)
    assert message in read_log()
    assert_episodes_intact(20)
    assert not list_workers()


@pytest.mark.parametrize(
    ("mode", "worker_count", "device"),
    [
        mark_slow("sync", 3, "cpu"),
        mark_slow("async", 2, "cpu"),
        pytest.param("async", 2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_run_recovers_from_kill_of_each_worker(mode, worker_count, device):
    kill_targets, first_worker_is_running, recovery_steps = [], [], []

    def kill_next_worker(record):
        if record["restarts"] == len(recovery_steps):
            recovery_steps.append(record["steps"])
            if not kill_targets:
                kill_targets.extend(list_workers())
            if len(recovery_steps) <= 3:
                time.sleep(0.5)  # until it idles: dying with the queue's lock restarts all workers
                kill_targets[-len(recovery_steps)].kill()
            if len(recovery_steps) == 2:
                first_worker_is_running.append(kill_targets[0].is_running())
        return len(recovery_steps) == 4 and record["steps"] > recovery_steps[-1] + 3200

    options = {"mode": mode, "workers": worker_count, "device": device}
    run = fit_small_run(partial(CounterEnv, 50), callback=kill_next_worker, **options)
    assert (run.stopped_by, run.restarts, first_worker_is_running) == ("callback", 3, [True])
    assert read_log().count("was killed by SIGKILL") == 3
    assert ("worker 0" if mode == "sync" else "the inference worker") in read_log()
    assert_episodes_intact(50)


@pytest.mark.slow
@pytest.mark.parametrize("mode_flags", [SYNC_FLAGS, ASYNC_FLAGS])
@pytest.mark.parametrize("fault", ["constructor", "raise"])
def test_env_that_always_raises_ends_command_with_its_traceback(mode_flags, fault):
    env_flags = f"{FAULT_INJECTION_FLAGS} --env-kwargs fault={fault} only_in_children=true"
    status, output = run_command("train", f"{env_flags} {mode_flags}")
    assert status == 1
    assert "toy_envs.py" in output
    assert output.endswith("ZeroDivisionError: the env's own message\n")


@pytest.mark.parametrize(
    ("mode", "fault", "message"),
    [
        ("serial", "raise", r"(?s)5 failures of the env group.*ZeroDivisionError"),
        mark_slow("async", "segfault", r"5 failures of rollout worker 0.*SIGSEGV"),
    ],
)
def test_repeated_failure_ends_run_with_its_cause(mode, fault, message):
    with pytest.raises(asyncrl.RunError, match=message):
        fit_small_run(partial(FaultInjectionEnv, fault), mode=mode)
    assert "Failed: aborted after 5 failures" in read_log()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "serial", "async"])
def test_run_with_rare_exceptions_completes(mode):
    class DivergingEnv(CounterEnv):
        def step(self, action):
            if self.np_random.random() < 1e-4:
                raise FloatingPointError
            return super().step(action)

    run = asyncrl.fit(DivergingEnv, steps=200_000, mode=mode, device="cpu")
    assert run.stopped_by == "steps"
    assert run.restarts > 10


@pytest.mark.parametrize("mode", ["serial", mark_slow("sync"), mark_slow("async")])
def test_env_exit_is_reported_with_status_and_traceback(mode):
    class ExitingEnv(CounterEnv):
        def step(self, action):
            sys.exit(3)

    with pytest.raises(asyncrl.RunError, match=r"(?s)exited with status 3.*sys\.exit\(3\)"):
        fit_small_run(ExitingEnv, mode=mode, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode_flags"),
    [("SIGUSR1", ASYNC_FLAGS), ("SIGUSR2", SYNC_FLAGS), ("SIGXCPU", "--mode serial")],
)
def test_scheduler_signal_to_every_process_saves_run(name, mode_flags):
    with start_command("train", f"{CARTPOLE_FLAGS} {mode_flags}") as process:
        wait_for_training()
        for member in [*process.children(recursive=True), process]:
            os.kill(member.pid, signal.Signals[name])
        status, output = wait_for_exit(process)
    assert status == 0, output
    assert "Warning" not in output
    last_record = read_metrics("run")[-1]
    assert (load_learner_state()["steps"], last_record["restarts"]) == (last_record["steps"], 0)


@pytest.mark.parametrize("mode", ["serial", mark_slow("sync")])
def test_nan_reward_ends_run_without_restart(mode):
    options = {"env_kwargs": {"fault": "nan reward"}, "mode": mode, "workers": 1}
    with pytest.raises(asyncrl.RunError, match=r"FaultInjectionEnv, step 5: reward is NaN"):
        fit_small_run("toy_envs:FaultInjectionEnv", **options)
    assert "Restarting" not in read_log()


@pytest.mark.slow
def test_memory_and_open_files_are_constant_over_200000_episodes():
    samples = []

    def sample_usage(record):
        processes = [psutil.Process(), *list_workers()]
        usage = [(process.memory_info().rss, process.num_fds()) for process in processes]
        samples.append((record["episodes"], *map(sum, zip(*usage, strict=True))))

    options = {"mode": "sync", "workers": 1, "envs": 64, "rollout": 32, "minibatch": 2048}
    fit_small_run(partial(CounterEnv, 1), steps=240_000, callback=sample_usage, **options)
    _, start_bytes, start_file_count = next(sample for sample in samples if sample[0] > 20_000)
    episode_count, end_bytes, end_file_count = samples[-1]
    assert episode_count >= 240_000
    assert end_bytes - start_bytes < 4e6  # less than one float object per episode
    assert end_file_count <= start_file_count + 2  # the resource monitor may be reading /proc
