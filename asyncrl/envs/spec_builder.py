"""Builds the spec of a user's env from its spaces, its wrappers and the result of a reset."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from asyncrl.envs import spaces
from asyncrl.envs.minigrid import catalog as minigrid
from asyncrl.envs.validation import CONVERSION_ERRORS
from asyncrl.envs.wrappers.action_masks import find_mask_method
from asyncrl.envs.wrappers.normalization import has_reward_normalization
from asyncrl.errors import OptionError
from asyncrl.spec import ACTION_MASK, EnvSpec, Leaf
from asyncrl.utils.arrays import to_numpy

_MAX_POLICY_OUTPUTS = 2**20
_MAX_OBSERVATION_ELEMENTS = {"image": 2**25, "continuous": 2**20, "discrete": 2**16}
_LARGE_MAGNITUDE = 2**16  # from which float32 values are more than 0.007 apart


def validate_space_sizes(observation_space: Space, action_space: Space) -> None:
    """Raise `OptionError` if a space exceeds a limit. This allocates nothing of its size."""
    output_count = sum(_count_outputs(space) for _, space in spaces.iterate_leaves(action_space))
    if output_count > _MAX_POLICY_OUTPUTS:
        raise OptionError(
            f"the action space needs {output_count:,} policy outputs, and the limit is "
            f"{_MAX_POLICY_OUTPUTS:,}; factor large choices into a MultiDiscrete space"
        )
    element_counts = Counter[str]()
    for path, space in spaces.iterate_leaves(observation_space):
        if path[:1] != (spaces.MASK_KEY,):
            element_counts[_get_element_kind(space)] += _count_elements(space)
    for kind, count in element_counts.items():
        if count > (limit := _MAX_OBSERVATION_ELEMENTS[kind]):
            raise OptionError(
                f"the observation space has {count:,} {kind} elements, and the limit is {limit:,}"
            )


def build_env_spec(
    observation_space: Space, action_space: Space, has_mask: bool
) -> tuple[EnvSpec, tuple[str, ...]]:
    """Return the spec for these spaces, and the observation keys that the agent ignores.

    `has_mask` is true if the env has an action mask outside its observation.
    """
    observations, ignored_keys = spaces.get_observation_leaves(observation_space)
    actions = spaces.get_action_leaves(action_space)
    is_mask_observed = spaces.MASK_KEY in getattr(observation_space, "keys", tuple)()
    if is_mask_observed or has_mask:
        path = (spaces.MASK_KEY,) if is_mask_observed else ()
        observations[ACTION_MASK] = Leaf("mask", (spaces.get_mask_size(actions),), "bool", path)
    return EnvSpec(observations, actions), tuple(ignored_keys)


def build_wrapped_env_spec(
    env: Any, observation_space: Space, action_space: Space, observation: Any, info: dict
) -> tuple[EnvSpec, tuple[str, ...]]:
    """`build_env_spec` for a single or vector `env` whose reset returned `observation`, `info`."""
    spec, ignored_keys = build_env_spec(observation_space, action_space, spaces.MASK_KEY in info)
    needs_mask = ACTION_MASK not in spec.observations and spaces.count_mask_entries(spec.actions)
    if needs_mask and find_mask_method(env):
        masked_spec, _ = build_env_spec(observation_space, action_space, has_mask=True)
        spec = replace(masked_spec, has_mask_method=True)
    leaves = {name: _widen_dtype(leaf, observation) for name, leaf in spec.observations.items()}
    if _is_minigrid_view(env, leaves, observation):
        del leaves["obs.direction"]
        leaves |= minigrid.SPEC.observations
        ignored_keys += ("obs.direction",)
    normalizes_reward = has_reward_normalization(env)
    return replace(spec, observations=leaves, normalizes_reward=normalizes_reward), ignored_keys


def _widen_dtype(leaf: Leaf, observation: Any) -> Leaf:
    """Store large 64-bit values as float64, even if their Box has the default dtype, float32."""
    if leaf.kind == "numbers" and not spaces.has_branches(leaf.path):
        with suppress(*CONVERSION_ERRORS):  # the adapter reports an invalid observation
            values = to_numpy(spaces.select_leaf(leaf, [observation])[0])
            if values.dtype in (np.float64, np.int64) and abs(values).max() >= _LARGE_MAGNITUDE:
                return replace(leaf, dtype="float64")
    return leaf


def _is_minigrid_view(env: Any, leaves: dict[str, Leaf], observation: Any) -> bool:
    """MiniGrid declares its 7x7 view as pixels, but it contains object, color and state indices.

    Wrappers such as `FullyObsWrapper` replace it with other codes, which may have the same shape.
    """
    unwrapped, view = getattr(env, "unwrapped", env), minigrid.SPEC.observations["obs.image"]
    is_minigrid = any(cls.__name__ == "MiniGridEnv" for cls in type(unwrapped).__mro__)
    has_default_keys = leaves.keys() - {ACTION_MASK} == {"obs.image", "obs.direction"}
    if not (is_minigrid and has_default_keys and leaves["obs.image"].shape == view.shape):
        return False
    image, (low, high) = to_numpy(observation["image"]), view.bounds
    if env.observation_space["image"] is unwrapped.observation_space["image"]:
        return bool(((image.ravel() >= low) & (image.ravel() <= high)).all())
    return np.array_equal(image, unwrapped.gen_obs()["image"])


def _count_elements(space: Space) -> int:
    return prod(map(int, space.shape or ()))


def _count_outputs(space: Space) -> int:
    if isinstance(space, Discrete):
        return int(space.n)
    if isinstance(space, MultiDiscrete):
        return int(space.nvec.sum(dtype=np.float64))  # an integer sum may overflow
    return _count_elements(space) * (2 if isinstance(space, MultiBinary) else 1)


def _get_element_kind(space: Space) -> str:
    if isinstance(space, Box) and spaces.make_box_leaf(space).kind == "image":
        return "image"
    return "discrete" if isinstance(space, Discrete | MultiDiscrete) else "continuous"
