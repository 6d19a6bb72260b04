"""Envs that workers cannot import by name."""

import threading
from pathlib import Path

import gymnasium
import pytest
from helpers import fit_small_run
from toy_envs import CounterEnv

import asyncrl
from asyncrl.parallel.pickling import PickledCallable


def create_annotated_factory():
    """Return an env factory whose annotations only a type checker can resolve."""

    class AnnotatedEnv(CounterEnv):
        unknown: Unknown  # noqa: F821

        def step(self, action: Unknown):  # noqa: F821
            return super().step(action)

    def make_env() -> Unknown:  # noqa: F821
        return AnnotatedEnv()

    return make_env


def test_callable_with_unresolvable_annotations_is_pickled():
    assert isinstance(PickledCallable(create_annotated_factory())(), CounterEnv)


@pytest.mark.slow
def test_env_with_unresolvable_annotations_runs_in_workers():
    assert fit_small_run(create_annotated_factory(), mode="sync", workers=2, steps=64).steps == 64


def test_env_registered_at_runtime_runs_in_workers():
    gymnasium.register("Local-v0", entry_point=lambda: CounterEnv(4))
    assert fit_small_run("Local-v0", mode="async", steps=64).return_mean == 4


def test_unpicklable_env_is_rejected_before_any_file_is_created():
    lock = threading.Lock()
    with pytest.raises(asyncrl.OptionError, match=r"cannot be pickled.*--mode serial"):
        asyncrl.fit(lambda: lock and CounterEnv())
    assert not list(Path().iterdir())
