"""`parallel_map`: its fallback to the calling process, and its reports of worker failures."""

import os
import threading
import time
from pathlib import Path

import pytest
from helpers import list_workers, wait_until

import asyncrl
from asyncrl.parallel import pool


@pytest.fixture(autouse=True)
def _spawn_immediately(monkeypatch):
    monkeypatch.setattr(pool, "SPAWN_DELAY_SECONDS", 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "injected fault"),
        pytest.param("crash", "exited with status 3", marks=pytest.mark.slow),
    ],
)
def test_parallel_map_reports_worker_failure(fault, message):
    parent_pid = os.getpid()

    def fail_in_worker(_):
        if os.getpid() == parent_pid:
            return wait_until(Path("worker-started").exists)
        Path("worker-started").touch()
        if fault == "crash":
            os._exit(3)
        raise ZeroDivisionError("injected fault")

    with pytest.raises(asyncrl.RunError, match=message):
        list(pool.parallel_map(fail_in_worker, [1, 2], process_count=2))


def test_parallel_map_runs_unpicklable_function_in_calling_process():
    lock = threading.Lock()

    def square(value):
        with lock:
            time.sleep(0.05)
        assert not list_workers()
        return value**2

    assert list(pool.parallel_map(square, [2, 3, 4], process_count=2)) == [(0, 4), (1, 9), (2, 16)]
