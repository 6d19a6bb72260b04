"""Evaluation during training."""

from functools import partial
from pathlib import Path

import gymnasium
import pytest
from helpers import fit_small_run, read_log, read_metrics
from toy_envs import FaultInjectionEnv
from wandb_records import read_wandb_history

pytestmark = pytest.mark.usefixtures("short_log_interval")


def test_evaluation_results_reach_metrics_and_videos_reach_wandb():
    entry_point = gymnasium.spec("CartPole-v1").entry_point
    gymnasium.register("LocalPole-v0", entry_point, max_episode_steps=5)
    options = {"eval_seconds": 0.01, "eval_episodes": 4, "eval_video": True, "wandb": "lab"}
    fit_small_run("LocalPole-v0", callback=lambda r: "eval/steps" in r, seconds=100, **options)
    last = read_metrics("run")[-1]
    assert last["eval/return_low"] == last["eval/return_mean"] == last["eval/return_high"] == 5
    assert 0 < last["eval/steps"] < last["steps"]
    video_path = read_wandb_history()[-1]["eval/video/path"]
    (copy,) = Path("run/wandb").glob(f"offline-*/files/{video_path}")
    assert copy.read_bytes() == Path("run", last["eval/video"]).read_bytes()


@pytest.mark.slow
def test_failed_evaluation_does_not_end_run():
    env = partial(FaultInjectionEnv, "raise", only_in_children=True)
    warning = "An evaluation raised ZeroDivisionError: the env's own message; training continues"
    run = fit_small_run(
        env, callback=lambda _: warning in read_log(), eval_seconds=0.01, seconds=100
    )
    assert (run.stopped_by, run.restarts) == ("callback", 0)
