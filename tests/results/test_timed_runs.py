import math

import pytest

from asyncrl.results.timed_runs import (
    TimedRun,
    _find_fallback,
    compute_steps_per_second,
    run_training,
)


def make_records(*rows):
    return [{"seconds": seconds, "steps": steps} | metrics for seconds, steps, metrics in rows]


@pytest.mark.parametrize(
    ("idle", "updated"), [({}, {"value_loss": 0.0}), ({"generation": 0}, {"generation": 1})]
)
def test_throughput_excludes_warm_up(idle, updated):
    warm_up = [(9, 10, idle), (11, 5000, idle), (13, 6000, updated), (15, 6010, updated)]
    records = make_records(*warm_up, (17, 6210, updated), (20, 6510, updated))
    assert TimedRun(None, "", records).steps_per_second == pytest.approx(100)
    assert math.isnan(TimedRun(None, "", make_records(*warm_up)).steps_per_second)


def test_throughput_ignores_records_without_steps_or_seconds():
    records = make_records(*((seconds, 100 * seconds, {"loss": 0}) for seconds in range(4)))
    records += [{"loss": 0, "seconds": 9}, {"loss": 0, "seconds": None, "steps": 1}]
    assert TimedRun(None, "", records).steps_per_second == pytest.approx(100)
    assert compute_steps_per_second(records) == pytest.approx(100)


def test_run_without_updates_has_no_throughput():
    records = make_records(*((seconds, 100 * seconds, {}) for seconds in range(9)))
    assert math.isnan(TimedRun(None, "", records).steps_per_second)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--device cpu --backend native --mode auto", None),
        ("--env dmlab_like", None),
        ("--device cuda", "ran with --device cpu instead of cuda"),
        ("--device cpu --backend cuda", "ran with --backend native instead of cuda"),
        ("--mode async", "ran with --mode serial instead of async"),
    ],
)
def test_fallback_is_an_error(flags, expected_error):
    config = {"device": "cpu", "backend": "native", "mode": "serial"}
    assert _find_fallback(flags.split(), config) == expected_error


@pytest.mark.slow
def test_restarted_worker_is_an_error_with_its_traceback():
    flags = "--env toy_envs:FaultInjectionEnv --env-kwargs fault=raise once=True --device cpu"
    run = run_training([*flags.split(), "--mode", "sync", "--workers", "1"], 180, 60)
    assert run.error == "restarted a worker"
    assert "Traceback" in run.output
    assert "the env's own message" in run.output


@pytest.mark.slow
def test_run_that_ends_before_its_first_update_is_an_error():
    flags = "--env CartPole-v1 --algo apex --replay-warmup 1e9 --device cpu --mode serial"
    run = run_training([*flags.split(), "--seconds", "5"], 180, steady_seconds=0.1)
    assert run.error == "stopped before 0.1 s of training in steady state"
