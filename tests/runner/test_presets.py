"""The defaults that an unknown env gets from its spaces."""

from functools import partial

import pytest
from gymnasium import spaces
from toy_envs import NoiseEnv

import asyncrl
from asyncrl.envs.factory import resolve_env
from asyncrl.models.distributions import ActionDistribution
from asyncrl.runner.resolve_config import resolve_config

BOX, DISCRETE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)


@pytest.mark.parametrize("actions", [DISCRETE, BOX, spaces.Tuple([DISCRETE, BOX])])
@pytest.mark.parametrize(
    ("observations", "core"),
    [
        (BOX, "none"),
        (spaces.Tuple([BOX, DISCRETE]), "none"),
        (spaces.Tuple([DISCRETE, spaces.MultiDiscrete([2, 3])]), "lstm"),
        (spaces.Box(0, 255, (30, 30, 3), "uint8"), "lstm"),
    ],
)
def test_image_and_discrete_observations_get_recurrent_core(observations, actions, core):
    env = resolve_env(partial(NoiseEnv, observations, actions), {})
    assert resolve_config({"env": "unknown", "device": "cpu"}, env, 1).config.core == core


@pytest.mark.parametrize(("sizes", "expected_std"), [([1], 1), ([1, 3], 0.25), ([17], 0.2)])
def test_initial_action_std_decreases_with_action_size(sizes, expected_std):
    actions = spaces.Tuple([spaces.Box(-9, 9, (size,)) for size in sizes])
    distribution = ActionDistribution(resolve_env(partial(NoiseEnv, BOX, actions), {}).spec)
    for component, size in zip(distribution.components, sizes, strict=True):
        assert component.log_std.exp().tolist() == pytest.approx([expected_std] * size)


@pytest.mark.slow
def test_policy_does_not_collapse_under_constant_negative_reward():
    """Without `recenter_returns`, the agent stops swinging and the return is -500."""
    run = asyncrl.fit("Acrobot-v1", steps=60_000, mode="serial", device="cpu")
    assert run.return_mean > -250
