"""The files of a run directory, its lock, and a full disk."""

import resource
from pathlib import Path

import pytest
import torch
from helpers import EVERY_BATCH, fit_small_run, load_learner_state, read_metrics, read_run_files
from torch.testing import assert_close
from toy_envs import CounterEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory


@pytest.fixture
def limit_file_size():
    """Yield a function that makes writes beyond a size fail, as on a full disk. None resets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or soft, hard))
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_directory_has_metrics_curve_checkpoint_and_reproducible_config():
    run = fit_small_run("dmlab_like", steps=64)
    last = read_metrics(run.dir)[-1]
    assert (last["steps"], last["frames"], last["episodes"]) == (64, 256, 0)
    assert (last["return_mean"], last["policy_lag"]) == (None, 0)
    assert {"seconds", "steps_per_s", "value_loss", "entropy", "bottleneck"} < last.keys()
    assert (run.dir / "curve.png").read_bytes().startswith(b"\x89PNG")
    newest = max(run.dir.glob("checkpoints/step-*.pt"))
    assert torch.load(newest, weights_only=True)["format"] == 2
    replica = asyncrl.fit(config=run.dir / "config.toml")
    assert replica.dir != run.dir
    actual, expected = load_learner_state(replica.dir), load_learner_state(run.dir)
    assert_close(actual["model"], expected["model"], rtol=0, atol=0)


def test_run_created_by_another_process_during_startup_is_not_overwritten():
    def make_env():
        if not Path("run").exists():
            fit_small_run(steps=32)
        return CounterEnv()

    with pytest.raises(asyncrl.RunError, match="another process has just created a run"):
        fit_small_run(make_env, steps=64)
    assert RunDirectory("run").load().config.env == "CartPole-v1"


def test_locked_directory_and_unrelated_config_are_not_modified():
    with RunDirectory("run").lock(), pytest.raises(asyncrl.RunError, match="in use"):
        fit_small_run(steps=32)
    Path("run/config.toml").write_text("unrelated = 1")
    with pytest.raises(asyncrl.OptionError, match="not a run's"):
        fit_small_run(steps=32)
    assert read_run_files() == {Path("run/config.toml"): b"unrelated = 1"}


@pytest.mark.parametrize(
    "name", ["config.toml", "summary.json", "curve.png", "log.txt", "videos/step-1.gif"]
)
def test_new_run_replaces_no_file_of_a_project(name):
    for path in Path("run/checkpoints/model.pt"), Path("run", name):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("seed = 1")
    files = read_run_files()
    with pytest.raises(asyncrl.OptionError, match=f"{name} is not a run's"):
        fit_small_run(steps=32)
    assert read_run_files() == files


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/best.pt"])
def test_project_with_files_of_another_trainer_is_rejected(name):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run", name).write_text("{}")
    with pytest.raises(asyncrl.RunError, match="a new run needs a directory without"):
        fit_small_run(steps=32)
    assert read_run_files() == {Path("run", name): b"{}"}


def test_directory_of_run_that_failed_at_startup_is_reusable(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunDirectory, "save", lambda *_: 1 / 0)
        fit_small_run(steps=32)
    assert fit_small_run(steps=32).steps == 32


@pytest.mark.parametrize("line", ['{"note": 1}', "[1]", '{"steps": null}'])
def test_resume_accepts_record_without_steps(line):
    fit_small_run(steps=32)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(f"{line}\n")
    asyncrl.fit(run_dir="run", steps=64)
    assert [record["steps"] for record in read_metrics("run")] == [32, 64]


def test_temporarily_full_disk_loses_no_record(limit_file_size, capsys):
    sizes = iter([None, 2000, 2000, None])
    options = {"steps": 320} | EVERY_BATCH
    fit_small_run(CounterEnv, callback=lambda _: limit_file_size(next(sizes, None)), **options)
    assert [record["steps"] for record in read_metrics("run")] == list(range(32, 321, 32))
    assert capsys.readouterr().out.count("cannot write") == 2


@pytest.mark.usefixtures("capsys")  # the limit would also apply to pytest's capture file
def test_permanently_full_disk_ends_run_and_keeps_older_checkpoints(limit_file_size):
    with pytest.raises(asyncrl.RunError, match=r"cannot write .*\.pt"):
        fit_small_run(CounterEnv, callback=lambda _: limit_file_size(2000), **EVERY_BATCH)
    limit_file_size(None)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "best.pt", "step-0000000000000.pt", "step-0000000000032.pt",
    ]  # fmt: skip
    assert asyncrl.fit(run_dir="run", steps=64).steps == 64
