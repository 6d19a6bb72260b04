"""Runs all checks in the order of the report."""

from collections.abc import Iterator, Sequence

from asyncrl.results.doctor.machine import check_driver, check_gpu, check_host, check_torch
from asyncrl.results.doctor.packages import check_packages
from asyncrl.results.doctor.report import CheckResult
from asyncrl.results.doctor.training import run_training_check, select_training_checks


def run_checks(
    patterns: Sequence[str], seconds: float, timeout_seconds: float
) -> Iterator[CheckResult]:
    """Yield the result of each install check, then of each selected training check.

    Args:
        patterns: Select the training checks whose names contain any of these; all if empty.
        seconds: The time for which each run is measured in steady state.
        timeout_seconds: The additional time after which a subprocess is killed.
    """
    training_checks = select_training_checks(patterns)
    yield from check_packages()
    yield from check_host()
    yield check_torch(timeout_seconds)
    yield (driver := check_driver(timeout_seconds))
    yield (gpu := check_gpu(driver.status == "passed", timeout_seconds))
    for check in training_checks:
        yield run_training_check(check, gpu.status == "passed", seconds, timeout_seconds)
