"""The stall timeout and `sys.exit` in evaluation, where envs may run in the calling process."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import wait_until
from toy_envs import CounterEnv
from toy_runs import train_run

from asyncrl.errors import RunError
from asyncrl.parallel import heartbeat, pool
from asyncrl.results.evaluation import evaluate

TIMEOUT_MESSAGE = r"was unresponsive for 0.5 s \(see --stall-seconds\)$"


class CallbackEnv(CounterEnv):
    """Calls `on_step` in each step."""

    def __init__(self, on_step):
        super().__init__()
        self.on_step = on_step

    def step(self, action):
        self.on_step()
        return super().step(action)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


@pytest.fixture
def evaluate_with():
    run_directory = train_run(CounterEnv, stall_seconds=0.5)
    return lambda on_step, **options: evaluate(
        run_directory, 4, env=lambda: CallbackEnv(on_step), workers=1, **options
    )


@pytest.mark.parametrize("video", [None, "a.gif"])
def test_blocked_env_times_out(evaluate_with, video):
    with pytest.raises(RunError, match=TIMEOUT_MESSAGE):
        evaluate_with(partial(time.sleep, 30), video=video)


def test_blocked_env_times_out_outside_main_thread(evaluate_with):
    event = threading.Event()
    with ThreadPoolExecutor(1) as executor, pytest.raises(RunError, match=TIMEOUT_MESSAGE):
        executor.submit(evaluate_with, partial(event.wait, 30)).result()
    event.set()


def test_reused_env_stays_in_one_thread_outside_main_thread():
    """An OpenGL context or an SQLite connection belongs to the thread that created it."""
    thread_counts = []

    class ThreadCountingEnv(CallbackEnv):
        def __init__(self):
            self.threads = {threading.current_thread()}
            super().__init__(lambda: self.threads.add(threading.current_thread()))

        def close(self):
            thread_counts.append(len(self.threads | {threading.current_thread()}))

    run_directory = train_run(CounterEnv, envs=1)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(evaluate, run_directory, 3, env=ThreadCountingEnv).result()
    assert set(thread_counts) == {1}


@pytest.mark.parametrize("video", [None, "a.gif"])
def test_env_exit_is_reported_with_status_and_traceback(evaluate_with, video):
    with pytest.raises(RunError, match=r"(?s)^the env exited with status 3.*self\.on_step\(\)"):
        evaluate_with(partial(sys.exit, 3), video=video)


def test_blocked_pool_worker_times_out(monkeypatch):
    monkeypatch.setattr(pool, "SPAWN_DELAY_SECONDS", 0)
    parent_pid = os.getpid()

    def block_in_worker(_):
        if os.getpid() == parent_pid:
            return wait_until(Path("blocked").exists)
        heartbeat.worker_context.get().set_initialized(True)
        Path("blocked").touch()
        return time.sleep(30)

    with pytest.raises(RunError, match=f"^pool worker 0 {TIMEOUT_MESSAGE}"):
        list(pool.parallel_map(block_in_worker, [1, 2], 2, timeout_seconds=0.5))


@pytest.mark.slow
def test_command_exits_if_env_blocks_in_native_code():
    script = (
        "import ctypes\n"
        "from asyncrl.cli import handle_command_errors\n"
        "from asyncrl.parallel.heartbeat import worker_context\n"
        "from asyncrl.parallel.watchdog import call_with_stall_timeout\n"
        "def block():\n"
        "    worker_context.get().set_initialized(True)\n"
        "    ctypes.CDLL(None).system(b'sleep 15 >&- 2>&-')\n"
        "with handle_command_errors(1):\n"
        "    call_with_stall_timeout(block, 0.5)\n"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.endswith("(see --stall-seconds), and cannot be interrupted\n")
