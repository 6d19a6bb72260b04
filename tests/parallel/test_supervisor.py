"""Failure policies and messages, with real worker processes."""

import multiprocessing
import sys
from contextlib import closing

import pytest
from helpers import list_workers, wait_until
from toy_workers import fail, send_and_return, supervise_child

from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import WorkerFailure
from asyncrl.parallel.process import WorkerFinished
from asyncrl.parallel.supervisor import Abort, Restart, Supervisor, Warn

ABORT = Abort("cannot continue without {name}, which {cause}")
FORBIDDEN_RESTART = Restart(lambda: pytest.fail("the worker must not restart"))
TRACEBACK_END = "ZeroDivisionError: the worker's message"


@pytest.fixture
def messages():
    return []


@pytest.fixture
def supervisor(messages):
    with closing(Supervisor(messages.append, poll_interval_seconds=0)) as supervisor:
        yield supervisor
    assert not list_workers()


def wait_for_workers(supervisor):
    wait_until(lambda: supervisor.poll_workers() or not supervisor.worker_names)


def test_finished_worker_reports_messages_then_result(supervisor, messages):
    supervisor.start_worker("worker", send_and_return, "hello", 7, on_failure=FORBIDDEN_RESTART)
    wait_for_workers(supervisor)
    assert messages == ["hello", WorkerFinished(7)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", TRACEBACK_END),
        ("kill", "was killed by SIGKILL"),
        ("exit", "SystemExit"),
        ("hang", "was unresponsive for 0.3 s (see --stall-seconds)"),
    ],
)
def test_restart_policy_reports_failure_then_restarts(supervisor, messages, fault, cause):
    def start_replacement():
        supervisor.start_worker("worker", abs, -7, on_failure=FORBIDDEN_RESTART)

    if fault == "hang":
        supervisor.timeout_seconds = 0.3
    supervisor.start_worker("worker", fail, fault, on_failure=Restart(start_replacement))
    wait_for_workers(supervisor)
    failure, finished = messages
    assert (type(failure), failure.name, finished) == (WorkerFailure, "worker", WorkerFinished(7))
    assert failure.cause.endswith(cause)


def test_restart_that_includes_other_failed_workers_runs_once(supervisor, messages):
    def start_replacements():
        for name in "ab":
            supervisor.start_worker(name, abs, -7, on_failure=FORBIDDEN_RESTART)

    supervisor.start_worker("a", fail, "kill", on_failure=Restart(start_replacements))
    supervisor.start_worker("b", fail, "kill", on_failure=FORBIDDEN_RESTART)
    wait_until(lambda: not multiprocessing.active_children())  # so that one poll sees both exits
    wait_for_workers(supervisor)
    assert [failure.name for failure in messages[:2]] == ["a", "b"]
    assert messages[2:] == [WorkerFinished(7)] * 2


@pytest.mark.parametrize(
    ("fault", "summary"),
    [
        ("raise", f"raised {TRACEBACK_END}"),
        ("run error", "raised the message for the user"),
        ("kill", "was killed by SIGKILL"),
    ],
)
def test_warn_policy_logs_one_line_even_at_startup(supervisor, messages, caplog, fault, summary):
    supervisor.start_worker("worker", fail, fault, False, on_failure=Warn("the run continues"))
    wait_for_workers(supervisor)
    assert (caplog.messages, messages) == ([f"worker {summary}; the run continues"], [])
    assert ("toy_workers.py" in caplog.records[0].details) == (fault == "raise")


def test_abort_policy_raises_with_name_and_cause(supervisor, messages):
    supervisor.start_worker("worker", fail, "kill", on_failure=ABORT)
    with pytest.raises(RunError, match="continue without worker, which was killed by SIGKILL"):
        wait_for_workers(supervisor)
    assert not messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run error",), "^the message for the user$"),
        (("raise", False), f"(?s)^worker failed to start; it raised\nTraceback.*{TRACEBACK_END}$"),
    ],
)
def test_error_that_would_recur_is_raised_without_restart(supervisor, arguments, message):
    supervisor.start_worker("worker", fail, *arguments, on_failure=FORBIDDEN_RESTART)
    with pytest.raises(RunError, match=message):
        wait_for_workers(supervisor)


@pytest.mark.parametrize(
    ("task", "forwarded"),
    [
        ((fail, "kill"), WorkerFailure("was killed by SIGKILL", "the child of the parent")),
        ((send_and_return, "hello", "the child's result"), "hello"),
    ],
)
def test_nested_supervisor_forwards_everything_but_results(supervisor, messages, task, forwarded):
    supervisor.start_worker("the parent", supervise_child, *task, on_failure=ABORT)
    wait_for_workers(supervisor)
    assert messages == [forwarded, WorkerFinished("the parent's result")]


def test_exit_status_is_reported_with_traceback(supervisor):
    supervisor.start_worker("worker", sys.exit, 3, on_failure=ABORT)
    with pytest.raises(RunError, match=r"(?s)exited with status 3.*Traceback.*SystemExit: 3"):
        wait_for_workers(supervisor)


def test_starting_worker_never_replaces_main_module(supervisor):
    observed_modules = []

    class Argument:
        def __reduce__(self):  # called while the process starts
            observed_modules.append(sys.modules["__main__"])
            return int, ()

    supervisor.start_worker("worker", abs, Argument(), on_failure=ABORT)
    assert observed_modules == [sys.modules["__main__"]]
