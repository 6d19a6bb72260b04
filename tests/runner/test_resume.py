"""What a resumed run keeps, and which options may change."""

import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tomli_w
from helpers import (
    fit_small_run,
    load_learner_state,
    mark_slow,
    read_log,
    read_metrics,
    read_run_files,
)
from torch.testing import assert_close
from toy_envs import CounterEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.options import read_options
from asyncrl.runner.resume import merge_resume_options


@pytest.mark.parametrize(("mode", "worker_count"), [("serial", 1), mark_slow("sync", 2)])
def test_resume_continues_schedule_optimizer_and_statistics(mode, worker_count):
    fit_small_run(steps=500, envs=5, rollout=4, lr=1e-3)
    before = load_learner_state()
    options = {"lr_schedule": "linear", "mode": mode, "workers": worker_count}
    run = asyncrl.fit(run_dir="run", steps=1000, **options)
    after, records = load_learner_state(), read_metrics("run")
    assert next(record for record in records if record["steps"] > 500)["lr"] == pytest.approx(5e-4)
    assert (run.steps, after["adam_steps"]) == (1000, 2 * before["adam_steps"])
    assert after["model"]["trunks.0.encoder.input_layer.encoders.0.normalizer.count"][0] == 1000
    assert after["recent_returns"][: before["episodes"]] == before["recent_returns"]
    seconds = [record["seconds"] for record in records]
    assert seconds == sorted(seconds)


def test_finished_run_resumes_unchanged_and_new_limit_extends_it():
    fit_small_run(steps=64)
    before = load_learner_state()
    assert asyncrl.fit(run_dir="run").steps == 64
    for key in "model", "adam_moments":
        assert_close(load_learner_state()[key], before[key], rtol=0, atol=0)
    assert asyncrl.fit(run_dir="run", seconds=0.1).steps > 64


def test_saved_time_limit_does_not_cap_new_step_limit():
    steps = fit_small_run(seconds=0.01).steps + 3200
    assert asyncrl.fit(run_dir="run", steps=steps).steps == steps


def test_auto_resolved_options_stay_unset_if_session_is_killed_before_first_checkpoint():
    fit_small_run(steps=32)
    directory, resolved = RunDirectory("run"), {"device": "cuda"}
    start = directory.load()
    config = replace(start.config, **resolved)
    directory.reset_to(replace(start, config=config, auto_resolved_options=resolved))
    saved_options = read_options(directory.config_file)
    assert "device" not in merge_resume_options(saved_options, {}, directory.load())


@pytest.mark.parametrize(
    "override",
    [
        {"hidden": [5]},
        {"core": "gru"},
        {"env": "Acrobot-v1"},
        {"env_kwargs": {"max_episode_steps": 5}},
    ],
)
def test_changed_fixed_option_is_rejected_and_modifies_no_file(override):
    fit_small_run(steps=32)
    files = read_run_files()
    with pytest.raises(asyncrl.OptionError, match=f"this run has {next(iter(override))}"):
        fit_small_run(steps=64, **override)
    assert read_run_files() == files


def edit_config_file(*removed_names, **new_values):
    path = Path("run/config.toml")
    options = {k: v for k, v in tomllib.loads(path.read_text()).items() if k not in removed_names}
    path.write_text(tomli_w.dumps(options | new_values))


def list_logged_changes():
    return [line.partition("Changed ")[2] for line in read_log().splitlines() if "Changed " in line]


def test_each_change_by_flag_or_file_is_logged_with_both_values():
    fit_small_run(steps=32, lr=0.001, gamma=0.9)
    asyncrl.fit(run_dir="run")
    assert list_logged_changes() == []
    edit_config_file(gamma=0.5)
    asyncrl.fit(run_dir="run", seed=7, lr=0.25)
    assert sorted(list_logged_changes()) == [
        "--gamma from 0.9 to 0.5",
        "--lr from 0.001 to 0.25",
        "--seed from 0 to 7",
    ]


def test_option_missing_from_file_takes_value_of_checkpoint():
    config = fit_small_run(steps=32, lr=0.125, seed=3, activation="tanh").config
    edit_config_file("lr", "seed", "activation", "env")
    assert asyncrl.fit(run_dir="run").config == config
    Path("run/config.toml").unlink()
    assert asyncrl.fit(run_dir="run").config == config


def test_stop_condition_removed_from_file_is_unset():
    fit_small_run(steps=32, target_return=1000)
    edit_config_file("target_return")
    assert asyncrl.fit(run_dir="run").config.target_return is None
    assert list_logged_changes() == ["--target-return from 1000 to unset"]


def test_env_keyword_missing_from_file_takes_value_of_checkpoint():
    """As in a format 1 Atari run, whose checkpoint gains `protocol_version` when it is loaded."""
    fit_small_run(CounterEnv, env_kwargs={"length": 2}, steps=32)
    edit_config_file(env_kwargs={})
    assert asyncrl.fit(run_dir="run", steps=64).config.env_kwargs == {"length": 2}


def test_env_kwargs_edited_in_file_are_rejected():
    fit_small_run(CounterEnv, env_kwargs={"length": 2}, steps=32)
    edit_config_file(env_kwargs={"length": 9})
    with pytest.raises(asyncrl.OptionError, match=r"env_kwargs \{'length': 2\} .* \{'length': 9\}"):
        asyncrl.fit(run_dir="run")


def create_closure(length):
    def make_env():
        return CounterEnv(length)

    return make_env


@pytest.mark.parametrize(
    "create_callable",
    [
        lambda length: partial(CounterEnv, length=length),
        lambda length: partial(CounterEnv, length),
        lambda length: lambda: CounterEnv(length),
        lambda length: {2: lambda: CounterEnv(2), 9: lambda: CounterEnv(9)}[length],
        create_closure,
    ],
    ids=["partial keyword", "partial argument", "lambda variable", "lambda constant", "closure"],
)
def test_resume_accepts_equal_callable_and_rejects_another(create_callable):
    fit_small_run(create_callable(2), steps=32)
    assert fit_small_run(create_callable(2), steps=64).return_mean == 2
    files = read_run_files()
    with pytest.raises(asyncrl.OptionError, match=r"has env.*\b2\b.* cannot resume with .*\b9\b"):
        fit_small_run(create_callable(9), steps=96)
    assert read_run_files() == files


def test_edited_body_of_named_env_function_is_logged():
    def make_env():
        return CounterEnv(2)

    fit_small_run(make_env, steps=32)

    def make_env():
        return CounterEnv(9)

    fit_small_run(make_env, steps=32)
    (change,) = list_logged_changes()
    assert change.endswith("from `CounterEnv 2` to `CounterEnv 9`")


def test_closure_may_capture_values_that_differ_between_sessions(tmp_path):
    call_count, calls = 0, []

    def run_script(steps, output_directory):
        def make_env():
            nonlocal call_count
            call_count += 1
            calls.append(call_count)
            env = CounterEnv(2)
            env.settings = steps, output_directory
            return env

        return fit_small_run(make_env, steps=steps)

    run_script(32, str(tmp_path / "first"))
    assert run_script(64, str(tmp_path / "second")).steps == 64
    changes = list_logged_changes()
    assert "env.steps from 32 to 64" in changes
    names = {change.split()[0].removeprefix("env.") for change in changes}
    assert names == {"--steps", "steps", "call_count", "calls", "output_directory"}


def test_resume_accepts_renewed_secret_but_no_other_keyword():
    tokens = set()

    def make_env(token, length=4):
        tokens.add(token)
        return CounterEnv(length)

    fit_small_run(make_env, steps=32, env_kwargs={"token": "first-secret"})
    tokens.clear()
    asyncrl.fit(make_env, run_dir="run", steps=64, env_kwargs={"token": "second-secret"})
    assert tokens == {"second-secret"}
    with pytest.raises(asyncrl.OptionError, match="cannot resume"):
        asyncrl.fit(make_env, run_dir="run", env_kwargs={"token": "third-secret", "length": 5})
