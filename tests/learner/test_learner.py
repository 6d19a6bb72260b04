"""The learner detects a sampler that uses outdated weights."""

import pytest
from helpers import fit_small_run, load_learner_state

import asyncrl
from asyncrl.parallel.weight_store import WeightStore


@pytest.mark.slow
def test_run_stops_if_sampler_receives_no_weights(monkeypatch):
    def disable_publishing(record):
        monkeypatch.setattr(WeightStore, "publish", lambda *_: None)

    with pytest.raises(asyncrl.RunError, match=r"the policy lag is \d+ updates"):
        fit_small_run(mode="async", steps=3200, callback=disable_publishing)
    assert 0 < load_learner_state()["steps"] < 1600
