"""The decisions of scripts/check_gpu.py, on runs with known results."""

import importlib
from pathlib import Path

import pytest

from asyncrl.results.doctor.report import CheckResult
from asyncrl.results.timed_runs import TimedRun


@pytest.fixture
def script(monkeypatch):
    for name in "scripts", "benchmarks":
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / name)
    module = importlib.import_module("check_gpu")
    monkeypatch.setattr(module, "check_gpu", lambda **_: CheckResult("gpu", "passed", "H100"))
    return module


@pytest.mark.parametrize(("rate", "expected"), [(99_000, False), (101_000, True)])
def test_atari_target_is_in_frames(script, monkeypatch, rate, expected):
    records = [
        {"seconds": t, "steps": rate * t, "frames": 4 * rate * t, "loss": 0} for t in range(4)
    ]
    monkeypatch.setattr(script, "run_training", lambda *_: TimedRun(None, "", records))
    assert script.main(("atari",)) is expected


@pytest.mark.parametrize(
    ("stopped_by", "seconds", "expected"),
    [("target_return", 29, True), ("target_return", 31, False), ("seconds", 29, False)],
)
def test_pong_must_reach_its_return_in_time(script, monkeypatch, stopped_by, seconds, expected):
    summary = {"stopped_by": stopped_by, "seconds": seconds, "return_mean": 18, "steps": 1}
    run = TimedRun(None, "", [], {"device": "cuda", "backend": "cuda"}, summary)
    monkeypatch.setattr(script, "run_training", lambda *_: run)
    assert script.main(("pong",)) is expected


def test_failed_stage_does_not_end_the_script(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "run_training", lambda *_: TimedRun("timed out", "its output"))
    assert script.main(("maze", "breakout")) is False
    output = capsys.readouterr().out
    assert output.count("timed out\nits output") == 2
    assert output.endswith("Failed stages: maze breakout\n")
