"""The bottleneck, and the metrics that come from the envs' `info`."""

from functools import partial
from statistics import median

import pytest
from helpers import fit_small_run, mark_slow, read_metrics
from toy_envs import CounterEnv, InfoEmittingEnv

pytestmark = [
    pytest.mark.usefixtures("short_log_interval"),
    pytest.mark.parametrize("mode", ["serial", mark_slow("async")]),
]


def test_slow_learner_is_reported_as_bottleneck(mode):
    fit_small_run(CounterEnv, mode=mode, epochs=60, steps=320)
    assert read_metrics("run")[-1]["bottleneck"] == "learner"


def test_numeric_info_becomes_metrics_and_other_keys_are_named_once(mode, capsys):
    fit_small_run(partial(InfoEmittingEnv, 4), mode=mode, seconds=0.8)
    records = [record for record in read_metrics("run") if "final_info/age" in record]
    assert {(r["final_info/age"], r["final_info/stats/even"]) for r in records} == {(4, 1)}
    assert median(record["info/age"] for record in records) == pytest.approx(2.5, abs=0.2)
    assert "info/undefined" not in records[-1]
    output = capsys.readouterr().out
    assert (output.count("info/blob"), output.count(r"info/[red]note\x1b[2J")) == (1, 1)
