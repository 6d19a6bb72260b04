import math

import pytest

from asyncrl.config import COMMON_GROUPS
from asyncrl.errors import OptionError
from asyncrl.learner.algorithms import ALGORITHMS, resolve_algorithm
from asyncrl.options import format_flag, get_option_names
from asyncrl.results.doctor import training
from asyncrl.results.doctor.training import run_training_check, select_training_checks
from asyncrl.results.timed_runs import TimedRun


def test_checks_cover_each_algorithm_and_pass_only_its_options():
    checks = select_training_checks()
    for device in "cpu", "cuda":
        assert {check.algo for check in checks if check.device == device} == set(ALGORITHMS)
    for check in checks:
        names = get_option_names(*COMMON_GROUPS, *resolve_algorithm(check.algo).option_groups)
        assert set(check.flags[::2]) <= set(map(format_flag, names))


def test_patterns_select_checks_by_name():
    names = [check.name for check in select_training_checks(["sac", "cpu/mode/sync"])]
    assert names == ["cpu/mode/sync", "cpu/algo/sac", "cuda/algo/sac"]
    with pytest.raises(OptionError, match="'tpu' matches no check"):
        select_training_checks(["sac", "tpu"])


@pytest.mark.parametrize("extra", ["cuda", "envpool"])
def test_check_without_its_extra_is_skipped_with_remedy(monkeypatch, extra):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    check = select_training_checks([f"backend/{extra}"])[0]
    result = run_training_check(check, has_gpu=True, seconds=1, timeout_seconds=1)
    assert (result.status, f'".[{extra}]"' in result.detail) == ("skipped", True)


def test_non_finite_loss_fails(monkeypatch):
    run = TimedRun(None, "", [{"value_loss": math.nan}])
    monkeypatch.setattr(training, "run_training", lambda *arguments: run)
    result = run_training_check(select_training_checks()[0], False, 1, 1)
    assert (result.status, result.detail) == ("failed", "value_loss is nan")
