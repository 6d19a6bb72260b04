"""The arguments that an env's callable binds, and its description."""

from argparse import Namespace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import fit_small_run
from toy_envs import CounterEnv
from toy_runs import train_run

import asyncrl
from asyncrl.envs.callables import describe_env_callable
from asyncrl.results.evaluation import evaluate


@pytest.mark.parametrize(
    ("env", "expected_return"),
    [
        (partial(CounterEnv, length=18), 18),
        (partial(CounterEnv, 18), 18),
        (partial(CounterEnv, terminate=True), 2),
        (CounterEnv, 2),
    ],
)
def test_partial_overrides_stored_keyword_in_evaluation(env, expected_return):
    run_directory = train_run(CounterEnv, env_kwargs={"length": 2})
    assert evaluate(run_directory, 2, env=env, workers=1).return_mean == expected_return


def test_partial_overrides_keyword_of_config_file():
    train_run(CounterEnv, env_kwargs={"length": 2})
    run = asyncrl.fit(partial(CounterEnv, length=5), config="run/config.toml", steps=64)
    assert (run.return_mean, run.config.env_kwargs) == (5, {})


def test_keyword_in_both_partial_and_env_kwargs_is_rejected():
    with pytest.raises(asyncrl.OptionError, match="partial and env_kwargs set length"):
        fit_small_run(partial(CounterEnv, length=5), env_kwargs={"length": 2}, steps=32)


def list_differences(first, second):
    """Return whether each part that differs is fixed."""
    old, new = describe_env_callable(first), describe_env_callable(second)
    return [old[name][1] and new[name][1] for name in old.keys() & new if old[name] != new[name]]


@pytest.mark.parametrize(
    ("create_callable", "is_fixed"),
    [
        (lambda value: partial(lambda size: CounterEnv(size), value), True),
        (lambda value: partial(CounterEnv, **{f"keyword{value}": 0}), True),
        (lambda value: partial(CounterEnv, f"ALE/Game-v{value}"), True),
        (lambda value: lambda size=value: CounterEnv(size), True),
        (lambda value: (lambda flags: lambda: CounterEnv(flags.size))(Namespace(size=value)), True),
        (lambda value: eval("lambda: CounterEnv(SIZE)", {"SIZE": value}), True),
        (lambda value: partial(CounterEnv, np.full(2000, value)), False),
        (lambda value: partial(CounterEnv, {"sizes": [value]}), False),
        (lambda value: partial(CounterEnv, f"/logs/{'ab'[value - 1]}"), False),
        (lambda value: (lambda kwargs: lambda: CounterEnv(**kwargs))({"length": value}), False),
    ],
)
def test_description_depends_only_on_values_that_callable_uses(create_callable, is_fixed):
    assert list_differences(create_callable(1), create_callable(1)) == []
    assert list_differences(create_callable(1), create_callable(2)) == [is_fixed]


def test_description_does_not_depend_on_source_line():
    first = describe_env_callable(lambda: CounterEnv(2))
    assert describe_env_callable(lambda: CounterEnv(2)) == first


def test_bytecode_of_another_python_version_is_not_compared(monkeypatch):
    fit_small_run(lambda: CounterEnv(2), steps=32)
    version = SimpleNamespace(version_info=SimpleNamespace(major=3, minor=99))
    monkeypatch.setattr("asyncrl.envs.callables.sys", version)
    assert fit_small_run(lambda: CounterEnv(length=2), steps=64).steps == 64


def test_description_omits_secrets():
    api_token, settings = "made-up-value", {"password": "made-up-value"}
    for env in lambda: CounterEnv(api_token, settings), partial(CounterEnv, token=api_token):
        text = str(describe_env_callable(env))
        assert "***" in text and "made-up-value" not in text
