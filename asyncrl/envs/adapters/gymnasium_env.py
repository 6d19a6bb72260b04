"""A batch of single Gymnasium envs, stepped sequentially."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import OrderEnforcing

from asyncrl.envs.info_stats import FINAL_INFO_PREFIX, INFO_PREFIX
from asyncrl.envs.seeding import to_int31_seeds
from asyncrl.envs.spaces import MASK_KEY, flatten_mask, select_leaf, to_env_actions, write_leaf
from asyncrl.envs.validation import CONVERSION_ERRORS, MASK_MISSING_AT_RESET, ValidatingAdapter
from asyncrl.envs.wrappers.layers import get_layers
from asyncrl.parallel.heartbeat import COUNTER
from asyncrl.spec import ACTION_MASK, FINAL_PREFIX, Arrays, EnvSpec, encode_done_flags
from asyncrl.utils.arrays import copy_nested

_OUTDATED_STEP_API = "must return observation, reward, terminated, truncated and info"
_EMPTY_INFO: dict = {}


class GymnasiumVecEnv(ValidatingAdapter):
    def __init__(self, name: str, make_env: Callable, spec: EnvSpec, env_count: int) -> None:
        super().__init__(name, make_env, spec, env_count)
        for env in self._envs:
            _remove_order_enforcing(env)
        self._step_methods = [env.step for env in self._envs]
        space = self._envs[0].observation_space
        self._box_shape: Any = space.shape if isinstance(space, Box) else None
        # `step` compares dtypes by identity, and an unpickled one is a copy.
        self._box_dtype = np.dtype(space.dtype.type) if isinstance(space, Box) else None

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        results = [
            copy_nested(self._reset_env(row, seed=seed))
            for row, seed in enumerate(to_int31_seeds(seeds))
        ]
        observations, infos = zip(*results, strict=True)
        self._write_observations(observations, infos, out)

    def step(self, actions: Arrays, out: Arrays) -> None:
        """Copy each env's outputs before the next env runs, because envs may share a buffer."""
        self._step_count += 1
        env_actions, heartbeat = to_env_actions(self.spec.actions, actions), self._context.heartbeat
        counter_values = range(heartbeat[COUNTER] + 1, heartbeat[COUNTER] + 1 + len(env_actions))
        rows = range(len(env_actions))
        calls = zip(counter_values, rows, self._step_methods, env_actions, strict=True)
        shape, dtype, ndarray = self._box_shape, self._box_dtype, np.ndarray
        observations: list[Any] = []
        rewards, infos = [], [_EMPTY_INFO] * len(env_actions)
        add_infos = self._info_aggregator.add_infos
        out["done_flags"][:] = 0
        # With the counter as a loop target, a heartbeat needs no function call.
        for heartbeat[COUNTER], row, step, action in calls:
            result = step(action)
            try:
                obs, reward, terminated, truncated, info = result
            except ValueError:
                raise self._make_error("step", _OUTDATED_STEP_API) from None
            rewards.append(reward if isinstance(reward, float) else copy_nested(reward))
            if info:
                add_infos(INFO_PREFIX, (info,))
                if MASK_KEY in info:
                    if ACTION_MASK not in self.spec.observations:
                        raise self._make_error(MASK_KEY, MASK_MISSING_AT_RESET)
                    infos[row] = copy_mask_info(info)
            if terminated or truncated:
                out["done_flags"][row] = encode_done_flags(terminated, truncated)
                if info:
                    add_infos(FINAL_INFO_PREFIX, (info,))
                if truncated:
                    self._write_final_observation(row, obs, infos[row], out)
                obs, infos[row] = self._reset_env(row)
            if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                observations.append(obs.tobytes())  # several times faster than a copy
            else:
                observations.append(copy_nested(obs))
        self._write_rewards(rewards, out)
        self._write_observations(self._decode_observations(observations), infos, out)
        self._end_step(out)

    def _decode_observations(self, copies: list[Any]) -> Any:
        """Convert those of the `copies` that are the bytes of a Box's element back to arrays."""
        shape, dtype = self._box_shape, self._box_dtype
        if dtype is None:
            return copies
        if set(map(type, copies)) == {bytes}:
            return np.ndarray((len(copies), *shape), dtype, bytearray().join(copies))
        return [np.ndarray(shape, dtype, x) if type(x) is bytes else x for x in copies]

    def _reset_env(self, row: int, **kwargs: Any) -> tuple[Any, dict]:
        """Return the first observation, and the `copy_mask_info` of its `info`."""
        observation, info = self._envs[row].reset(**kwargs)
        self._context.send_heartbeat()
        return observation, copy_mask_info(info)

    def _write_final_observation(self, row: int, observation: Any, info: dict, out: Arrays) -> None:
        final = {name: out[FINAL_PREFIX + name][row, None] for name in self.spec.observations}
        self._write_observations([copy_nested(observation)], [info], final)

    def _write_observations(self, observations: Sequence, infos: Sequence, out: Arrays) -> None:
        for name, leaf in self.spec.observations.items():
            try:
                write_leaf(leaf, get_leaf_values(self.spec, name, observations, infos), out[name])
            except CONVERSION_ERRORS as error:
                raise self._make_error(name, error) from None


def _remove_order_enforcing(env: Any) -> None:
    """The adapter resets before it steps, so that wrapper would only slow each step."""
    for outer, inner in pairwise(get_layers(env)):
        if type(inner) is OrderEnforcing:
            outer.env = inner.env


def copy_mask_info(info: dict) -> dict:
    """Return an `info` that has only a copy of the action mask, if there is one."""
    return copy_nested({MASK_KEY: info[MASK_KEY]}) if info and MASK_KEY in info else _EMPTY_INFO


def get_leaf_values(
    spec: EnvSpec, name: str, observations: Sequence[Any], infos: Sequence[dict]
) -> Sequence[Any]:
    """Return the field `name` of each observation. A missing action mask allows every action."""
    leaf = spec.observations[name]
    if name != ACTION_MASK:
        return select_leaf(leaf, observations)
    masks: Any = select_leaf(leaf, observations) if leaf.path else [x.get(MASK_KEY) for x in infos]
    if all(type(mask) is np.ndarray and mask.shape == masks[0].shape for mask in masks):
        return flatten_mask(spec.actions, masks, (len(masks),))
    return [
        np.ones(leaf.shape) if mask is None else flatten_mask(spec.actions, mask) for mask in masks
    ]
