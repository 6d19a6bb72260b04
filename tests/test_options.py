"""Parsing, validation and merging of option values."""

import re
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import fit_small_run
from toy_envs import CounterEnv

import asyncrl
from asyncrl.config import Config
from asyncrl.errors import OptionError
from asyncrl.options import MAX_VALUES, format_flag, merge_options, read_options, validate_options
from asyncrl.train import parse_arguments
from asyncrl.utils.option_hints import FLAGS_BY_FOREIGN_NAME


class KeywordEnv(CounterEnv):
    """Appends the keyword that it receives to `received`."""

    received: ClassVar[list] = []

    def __init__(self, value):
        super().__init__()
        self.received.append(value)


def test_parse_arguments_returns_only_specified_flags():
    flags = "--env x --envs=64 --steps 2.5e6 --hidden 8 9 --no-normalize-returns"
    flags += " --env-kwargs a=1 b=c d=false"
    assert parse_arguments(flags.split()) == {
        "env": "x",
        "envs": 64,
        "steps": 2_500_000,
        "hidden": (8, 9),
        "normalize_returns": False,
        "env_kwargs": {"a": 1, "b": "c", "d": False},
    }


def test_parse_arguments_accepts_literals_of_wandb_sweep_agent():
    flags = ["--env=CartPole-v1", "--hidden=[8, 4]", "--gae_lambda=0.5", "--previous_action=True"]
    flags += ["--normalize_returns=False", "--env_kwargs={'max_episode_steps': 5}", "--lr=1e-05"]
    assert parse_arguments(flags) == {
        "env": "CartPole-v1", "hidden": (8, 4), "gae_lambda": 0.5, "previous_action": True,
        "normalize_returns": False, "env_kwargs": {"max_episode_steps": 5}, "lr": 1e-5,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "did you mean 'epochs'"),
        ({"core": "lsmt"}, "did you mean 'lstm'"),
        ({"envs": 0}, "envs must be positive"),
        ({"envs": True}, "envs must be int"),
        ({"envs": "8"}, "envs must be int"),
        ({"hidden": [8, -1]}, "hidden must be positive"),
        ({"gamma": 1.5}, "gamma must be between 0 and 1"),
        ({"lr": float("nan")}, "lr must be zero or more"),
        ({"env_kwargs": {"a": None}}, "env_kwargs"),
        ({"env_kwargs": {"a": np.ones(2)}}, "env_kwargs.a is an array.*functools.partial"),
        ({"env_kwargs": {"a": [{"b": torch.ones(())}]}}, "env_kwargs.a.b is an array"),
    ],
)
def test_validate_options_names_invalid_value(options, message):
    with pytest.raises(OptionError, match=message):
        validate_options(options)


def test_read_options_names_file_and_line_of_syntax_error():
    Path("invalid.toml").write_text("envs = 4\nlr = fast\n")
    with pytest.raises(OptionError, match=r"invalid\.toml: .*line 2"):
        read_options("invalid.toml")


def test_merge_options_merges_env_kwargs_by_key():
    merged = merge_options({"env_kwargs": {"a": 1, "b": 2}}, {"env_kwargs": {"b": 3}})
    assert merged == {"env_kwargs": {"a": 1, "b": 3}}


def test_numpy_values_produce_loadable_checkpoints():
    options = {"lr": np.float64(1e-3), "steps": np.int64(32), "hidden": np.array([5])}
    fit_small_run(CounterEnv, env_kwargs={"length": np.int64(4)}, **options)
    assert asyncrl.fit(run_dir="run", steps=64).return_mean == 4


@pytest.mark.parametrize(
    ("env", "env_kwargs", "expected"),
    [
        (KeywordEnv, {"value": (1, [2, (3,)])}, "(1, [2, (3,)])"),
        (KeywordEnv, {"value": np.float32(0.5)}, "0.5"),
        (partial(KeywordEnv, value=np.array([1, 2])), {}, "array([1, 2])"),
    ],
)
def test_env_receives_same_keyword_at_start_on_resume_and_from_stored_config(
    env, env_kwargs, expected
):
    KeywordEnv.received.clear()
    fit_small_run(env, env_kwargs=env_kwargs, steps=32)
    asyncrl.fit(env, run_dir="run", steps=64)
    asyncrl.fit(env, config="run/config.toml")
    assert set(map(repr, KeywordEnv.received)) == {expected}


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("n-steps", "--rollout"),
        ("learning-rate", "--lr"),
        ("ent-coef", "--entropy"),
        ("num_envs", "--envs"),
        ("total-timesteps", "--steps"),
        ("batch_size", "--minibatch"),
    ],
)
def test_option_of_another_trainer_names_our_flag(name, flag):
    Path("options.toml").write_text(f"{name} = 1")
    for call in (
        partial(parse_arguments, ["--env", "CartPole-v1", f"--{name}", "1"]),
        partial(parse_arguments, [f"--{name}=1"]),
        partial(asyncrl.fit, "CartPole-v1", **{name.replace("-", "_"): 1}),
        partial(asyncrl.fit, "CartPole-v1", config="options.toml"),
    ):
        with pytest.raises(OptionError, match=f"; use {flag} "):
            call()


def test_hints_map_only_unknown_names_to_existing_flags():
    flags = set(map(format_flag, vars(Config())))
    assert set(FLAGS_BY_FOREIGN_NAME.values()) <= flags
    assert not flags & set(map(format_flag, FLAGS_BY_FOREIGN_NAME))


@pytest.mark.parametrize(("name", "limit"), MAX_VALUES.items())
def test_value_above_documented_limit_is_rejected_with_both_numbers(name, limit):
    def wrap_value(value):
        return {name: (value,) if name == "hidden" else value}

    assert validate_options(wrap_value(limit)) == wrap_value(limit)
    with pytest.raises(OptionError, match=f"{name} is {limit + 1:,}, and the limit is {limit:,}"):
        validate_options(wrap_value(limit + 1))
    manual = (Path(__file__).parents[1] / "docs/training.md").read_text()
    assert re.search(rf"`{format_flag(name)}`.*\| {limit:,} \|", manual)
