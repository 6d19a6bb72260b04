"""Only failures without progress between them end a run."""

import time

import pytest

from asyncrl.errors import RunError
from asyncrl.parallel.failures import RestartLimiter, describe_exception
from asyncrl.parallel.heartbeat import WorkerFailure


@pytest.fixture
def limiter():
    return RestartLimiter(rollout_length=32)


def test_fifth_failure_of_one_process_without_progress_raises(limiter):
    for name in "ab" * 4:
        limiter.record_failure(WorkerFailure("was killed", name), 100)
    with pytest.raises(RunError, match="5 failures of b without progress; it last was killed"):
        limiter.record_failure(WorkerFailure("was killed", "b"), 100)
    assert limiter.restart_count == 8


def test_failures_with_progress_are_all_counted_but_not_all_logged(limiter, caplog):
    for steps in range(100):
        limiter.record_failure(WorkerFailure("was killed", "worker"), steps)
        limiter.record_failure(WorkerFailure(f"raised\nKeyError: {steps}", "envs", 32), 0)
    assert limiter.restart_count == 200
    assert len(caplog.messages) == 2 * len([1, 2, 3, 4, 5, 8, 16, 32, 64])
    assert caplog.messages[-1].endswith("KeyError: 63 (64 such failures so far)")


def test_env_group_that_always_fails_at_one_step_ends_run_while_others_train(limiter):
    with pytest.raises(RunError, match="after 5 failures"):
        for steps in range(5):
            limiter.record_failure(WorkerFailure("raised", "envs", 31), steps)


def test_env_group_that_fails_at_random_steps_is_retried_for_ten_seconds(limiter, monkeypatch):
    with pytest.raises(RunError, match="after 21 failures"):
        for index in range(30):
            monkeypatch.setattr(time, "monotonic", lambda index=index: index / 2)
            limiter.record_failure(WorkerFailure("raised", "envs", index), 0)


@pytest.mark.parametrize(("code", "status"), [(3, 3), (None, 0), ("a message", 1)])
def test_exit_status_is_the_one_that_python_would_use(code, status):
    assert describe_exception(SystemExit(code)).startswith(f"exited with status {status} ")
