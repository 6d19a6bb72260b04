"""Corrupt, non-finite and newer checkpoints, and the selection of the best one."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import EVERY_BATCH, fit_small_run, load_learner_state, read_metrics
from torch.testing import assert_close
from toy_envs import CounterEnv

import asyncrl
from asyncrl.artifacts.checkpoint import FORMAT_VERSION, Checkpoint
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.learner.algorithms.appo import Appo
from asyncrl.runner import runner


def test_corrupt_tensor_bytes_are_detected():
    path = max(fit_small_run(steps=32).dir.glob("checkpoints/step-*.pt"))
    moments = load_learner_state()["adam_moments"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(moments, bytes(len(moments))))
    assert load_learner_state()["steps"] == 0


def test_truncated_checkpoint_falls_back_to_previous_one_but_never_to_new_run(caplog):
    fit_small_run(steps=320, **EVERY_BATCH)
    paths = sorted(Path("run/checkpoints").glob("step-*.pt"))
    assert len(paths) == 3
    paths[-1].write_bytes(paths[-1].read_bytes()[:500])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"seconds": 1, "ste{"seconds": 2}\n{"sec')
    assert asyncrl.fit(run_dir="run", steps=384).steps == 384
    assert f"{paths[-1]} is corrupt" in caplog.text
    steps = [record["steps"] for record in read_metrics("run")]
    assert steps == sorted(steps)

    for path in Path("run/checkpoints").glob("*.pt"):
        path.write_bytes(b"")
    with pytest.raises(asyncrl.RunError, match="no valid step checkpoint"):
        asyncrl.fit(run_dir="run")


def test_newer_format_is_rejected():
    torch.save({"format": FORMAT_VERSION + 1}, "newer.pt")
    with pytest.raises(asyncrl.RunError, match="newer asyncrl"):
        Checkpoint.load(Path("newer.pt"))


def test_diverging_run_leaves_only_finite_checkpoints():
    with pytest.raises(asyncrl.RunError, match="not finite"):
        fit_small_run(lr=1e30, steps=3200)
    assert all(tensor.isfinite().all() for tensor in load_learner_state()["model"].values())


@pytest.mark.parametrize("is_initial", [True, False])
def test_state_that_cannot_be_loaded_is_never_saved(is_initial, monkeypatch):
    get_state = Appo.state_dict

    def get_state_with_array(self):
        return get_state(self) | {"counts": np.zeros(2) if is_initial or self.version else None}

    monkeypatch.setattr(Appo, "state_dict", get_state_with_array)
    with pytest.raises(asyncrl.RunError, match=r"only tensors and built-in types.*numpy\.ndarray"):
        fit_small_run(steps=32)
    steps = [Checkpoint.load(path).steps for path in Path("run/checkpoints").glob("*.pt")]
    assert steps == ([] if is_initial else [0])


class ScheduledRewardEnv(CounterEnv):
    """Episodes of eight steps. The nth pays `returns[n]`, and later ones pay nothing."""

    def __init__(self, returns):
        super().__init__(length=8)
        self.returns = iter(returns)

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        reward = next(self.returns, 0) if terminated or truncated else 0
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize(
    ("returns", "peak_steps"), [([60], 32), ([0] * 30 + [10] * 25, 55 * 32)], ids=["early", "late"]
)
def test_best_checkpoint_is_state_at_highest_record(returns, peak_steps, monkeypatch):
    monkeypatch.setattr(runner, "_LOG_INTERVAL_SECONDS", 0)
    options = {"env_kwargs": {"returns": returns}, "checkpoint_seconds": 1e6}
    fit_small_run(ScheduledRewardEnv, steps=100 * 32, **options)
    asyncrl.fit(ScheduledRewardEnv, run_dir="run", steps=102 * 32)
    best = RunDirectory("run").load("best")
    assert (best.steps, fmean(best.learner["recent_returns"])) == (peak_steps, max(returns))
    fit_small_run(ScheduledRewardEnv, steps=peak_steps, run_dir="reference", **options)
    assert_close(best.learner["model"], load_learner_state("reference")["model"], rtol=0, atol=0)
