"""The leaves that spaces become, and the limits on their sizes."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import FrameStackObservation
from helpers import fit_small_run
from minigrid.wrappers import FullyObsWrapper, SymbolicObsWrapper, ViewSizeWrapper
from toy_cue_envs import OffsetCueEnv, TableCueEnv
from toy_envs import NoiseEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs import spaces
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.results.evaluation import evaluate
from asyncrl.spec import Leaf

COLUMN_BOUNDS = np.tile(np.arange(1, 21, dtype=np.float32), (30, 1))


@pytest.mark.parametrize(
    ("box", "kind", "dtype"),
    [
        (Box(-np.inf, np.inf, (30, 20)), "numbers", "float32"),
        (Box(0, 1e7, (64, 64)), "numbers", "float32"),
        (Box(-COLUMN_BOUNDS, COLUMN_BOUNDS), "numbers", "float32"),
        (Box(0, np.stack([COLUMN_BOUNDS] * 4)), "numbers", "float32"),
        (Box(0, 1, (30, 20)), "image", "float32"),
        (Box(0, 255, (30, 20), np.uint8), "image", "uint8"),
        (Box(0, 65535, (30, 20), np.uint16), "image", "float32"),
        (Box(0, np.inf, (30, 20, 1)), "image", "float32"),
        (Box(0, np.ones((30, 20, 1), np.float32) * np.float32([1, 50])), "image", "float32"),
        (Box(-1, 1, (3,), np.float64), "numbers", "float64"),
        (Box(0, 2**40, (3,), np.int64), "numbers", "float64"),
        (Box(0, 1000, (3,), np.int64), "numbers", "float32"),
    ],
)
def test_box_leaf_kind_and_dtype(box, kind, dtype):
    leaf = spaces.make_box_leaf(box)
    assert (leaf.kind, leaf.dtype) == (kind, dtype)


@pytest.mark.parametrize("space_dtype", ["float64", "float32"])
def test_large_float64_observations_are_stored_exactly(start_envs, space_dtype):
    _, arrays = start_envs(partial(OffsetCueEnv, 1.7e9, space_dtype), env_count=16)
    assert set(arrays["obs"][:, 0].tolist()) == {1.7e9, 1.7e9 + 1}


def make_stacked_table_env():
    return FrameStackObservation(TableCueEnv(), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_env", [TableCueEnv, make_stacked_table_env, partial(OffsetCueEnv, 1.7e9, "float64")]
)
def test_cue_beside_large_values_is_learned(make_env):
    assert asyncrl.fit(make_env, mode="serial", device="cpu", steps=30_000).return_mean > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("box", "stored"),
    [
        (Box(-1e3, 1e3, (24, 20)), Leaf("image", (24, 20, 1), "float32", env_shape=(24, 20))),
        (Box(-1e3, 1e3, (24, 20, 1)), Leaf("image", (24, 20, 1), "float32")),
        (Box(-1, 1, (3,), np.float64), Leaf("numbers", (3,), "float32")),
    ],
)
def test_stored_run_keeps_its_leaves(monkeypatch, box, stored):
    def make_env():
        return NoiseEnv(box)

    with monkeypatch.context() as patch:
        patch.setattr(spaces, "make_box_leaf", lambda *_: stored)
        fit_small_run(make_env, steps=32)
    assert fit_small_run(make_env, steps=64).steps == 64
    assert RunDirectory("run").load().spec.observations == {"obs": stored}
    assert evaluate("run", env=make_env, episodes=2, workers=1).length_mean == 20


def test_stored_multi_agent_run_keeps_its_leaves(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(spaces, "select_number_dtype", lambda _: "float64")
        stored = resolve_env("mpe/simple_adversary-v3", {}).spec
    env = resolve_env("mpe/simple_adversary-v3", {})
    assert env.spec != stored == env.with_stored_spec(stored).backends["gymnasium"](1).spec


def test_stored_spec_with_other_shape_is_rejected():
    env = resolve_env(TableCueEnv, {})
    stored = replace(env.spec, observations={"obs": Leaf("numbers", (20, 24), "float32")})
    with pytest.raises(OptionError, match="spaces are not those"):
        env.with_stored_spec(stored)


@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [
        (FullyObsWrapper, "numbers"),
        (SymbolicObsWrapper, "numbers"),
        (ViewSizeWrapper, "categories"),
    ],
)
def test_wrapped_7x7_minigrid_trains(wrapper, kind):
    run = fit_small_run(lambda: wrapper(gymnasium.make("MiniGrid-MemoryS7-v0")), steps=128)
    assert (run.steps, run.restarts) == (128, 0)
    assert RunDirectory("run").load().spec.observations["obs.image"].kind == kind


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Discrete(2), Discrete(10**9), "1,000,000,000 policy outputs, and the limit is 1,048,576"),
        (Discrete(2), MultiDiscrete([2**62] * 4), "policy outputs"),
        (Discrete(2), MultiBinary(10**9), "2,000,000,000 policy outputs"),
        (Discrete(2), Tuple([Discrete(10**6)] * 2), "2,000,000 policy outputs"),
        (
            MultiBinary(10**8),
            Discrete(2),
            "100,000,000 continuous elements, and the limit is 1,048",
        ),
        (Dict(a=Box(0, 1, (2 * 10**6,))), Discrete(2), "2,000,000 continuous elements"),
        (
            MultiDiscrete([2] * 10**5),
            Discrete(2),
            "100,000 discrete elements, and the limit is 65,536",
        ),
        (
            Tuple([Box(0, 255, (1024, 1024, 1), np.uint8)] * 33),
            Discrete(2),
            "34,603,008 image elements",
        ),
    ],
)
def test_huge_space_is_rejected_before_reset(observations, actions, message):
    class HugeEnv(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, **_):
            pytest.fail("the env was reset")

    with pytest.raises(OptionError, match=message):
        resolve_env(HugeEnv, {})
