"""Users' Gymnasium vector envs, which may use arrays or tensors on any device."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.envs import spaces
from asyncrl.envs.info_stats import FINAL_INFO_PREFIX, INFO_PREFIX
from asyncrl.envs.seeding import to_int31_seeds
from asyncrl.envs.spaces import MASK_KEY, select_leaf, write_leaf
from asyncrl.envs.validation import (
    CONVERSION_ERRORS,
    MASK_MISSING_AT_RESET,
    REWARD_LEAF,
    ValidatingAdapter,
)
from asyncrl.errors import OptionError
from asyncrl.spec import (
    ACTION_MASK,
    FINAL_PREFIX,
    SKIPPED,
    TERMINATED,
    Arrays,
    EnvSpec,
    Leaf,
    encode_batch_done_flags,
)
from asyncrl.utils.arrays import get_device, get_namespace, to_array, to_numpy

_UNDECLARED_MODE = (
    "returned a reward or a done flag right after the end of an episode, where NEXT_STEP autoreset "
    'only resets; declare metadata["autoreset_mode"]'
)
# The keys of Gymnasium 1.x and 0.29, and of Stable-Baselines3.
_SAME_STEP_INFO_KEYS = {"final_obs", "final_info", "final_observation", "terminal_observation"}

log = logging.getLogger("asyncrl")


class VectorEnvAdapter(ValidatingAdapter):
    """Concatenates shards, which are vector envs of B envs each, in any autoreset mode.

    `make_env()` returns a shard of `fixed_size` envs. If `fixed_size` is 0, the only shard is
    `make_env(num_envs=env_count)`.

    If the buffers are tensors, `step` does not wait for their device, so it cannot branch on done
    flags, and invalid values and `info` are reported only by `flush_steps`.
    """

    _excluded_info_keys = (MASK_KEY, "final_obs", "final_info")

    def __init__(
        self, name: str, make_env: Callable, spec: EnvSpec, fixed_size: int, env_count: int
    ) -> None:
        self._shard_size = fixed_size or env_count
        make_shard = make_env if fixed_size else partial(make_env, num_envs=env_count)
        super().__init__(name, make_shard, spec, env_count // self._shard_size, self._shard_size)
        mode = get_declared_autoreset_mode(name, self._envs[0])
        self._autoreset_mode, self._is_mode_assumed = mode or AutoresetMode.NEXT_STEP, not mode
        self._announced_causes: set[str] = set()

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        self._set_buffer_device(get_device(out["reward"]))
        # By shard: the envs whose next step only resets, and the device of the shard's tensors.
        self._is_resetting = [to_array([False] * self._shard_size, self._device)] * len(self._envs)
        self._env_devices = []
        for index, seed in enumerate(to_int31_seeds(seeds[:: self._shard_size])):
            observations, info = self._envs[index].reset(seed=seed)
            self._write_observations(observations, info, self._slice_shard(out, index))
            self._env_devices.append(get_tensor_device(self.spec, observations))
            self._context.send_heartbeat()
        self.flush_steps()

    def step(self, actions: Arrays, out: Arrays) -> None:
        self._step_count += 1
        try:
            for index in range(len(self._envs)):
                self._step_shard(index, actions, out)
                self._context.send_heartbeat()
        except Exception:
            self.flush_steps()  # an earlier NaN is the more likely cause, and must end the run
            raise
        self._end_step(out)

    def flush_steps(self) -> None:
        """Wait for the steps so far, report their `info`, and raise `RunError` for invalid ones."""
        if self._device is None:
            return
        if violation := self._validator.pop_first_violation():
            raise self._make_error(violation.field, violation.cause, violation.step)
        self._device_info_aggregator.report_tensors()

    def _set_buffer_device(self, device: Any) -> None:
        self._device, self._xp = device, get_namespace(device)
        self._action_constants = {
            name: spaces.get_action_constants(leaf, device)
            for name, leaf in self.spec.actions.items()
        }
        if device is not None:  # rollout workers must not import torch
            from asyncrl.envs.device_info_stats import DeviceInfoAggregator
            from asyncrl.envs.device_validation import DeferredValidator

            self._validator = DeferredValidator(self.spec.observations, device)
            self._device_info_aggregator = DeviceInfoAggregator(self._excluded_info_keys)
            self._info_aggregator = self._device_info_aggregator

    def _read_row_mask(self, row_mask: Any, cause: str) -> np.ndarray:
        """Return the [B] `row_mask` on the host, and announce once that `cause` requires that."""
        if self._device is not None and cause not in self._announced_causes:
            self._announced_causes.add(cause)
            log.warning("env %s: each step waits for the GPU, because %s", self._name, cause)
        return to_numpy(row_mask)

    def _slice_shard(self, arrays: Arrays, index: int) -> Arrays:
        if len(self._envs) == 1:
            return arrays
        rows = slice(index * self._shard_size, (index + 1) * self._shard_size)
        return {name: array[rows] for name, array in arrays.items()}

    def _step_shard(self, index: int, actions: Arrays, out: Arrays) -> None:
        actions, out = self._slice_shard(actions, index), self._slice_shard(out, index)
        env, is_resetting = self._envs[index], self._is_resetting[index]
        env_actions = spaces.to_vector_env_actions(
            self.spec.actions, actions, self._env_devices[index], self._action_constants
        )
        observations, rewards, terminated, truncated, info = env.step(env_actions)
        xp, device, is_stepping = self._xp, self._device, ~is_resetting
        terminated, truncated = to_array(terminated, device), to_array(truncated, device)
        try:
            self._write_leaf("reward", REWARD_LEAF, rewards, out)
        except CONVERSION_ERRORS as error:
            raise self._make_error("reward", error) from None
        if self._is_mode_assumed:
            has_outcome = xp.logical_or(terminated, truncated) | (out["reward"] != 0)
            self._verify_assumed_mode(info, is_resetting & has_outcome)
        terminated = xp.logical_and(terminated, is_stepping)
        truncated = xp.logical_and(truncated, is_stepping)
        done = terminated | truncated
        flags = encode_batch_done_flags(terminated, truncated, life_lost=False)
        out["done_flags"][...] = xp.where(is_resetting, TERMINATED | SKIPPED, flags)
        self._aggregate_info(info, done, is_stepping)

        if device is not None or truncated.any():
            self._write_final_observations(observations, info, truncated, out)
        if self._autoreset_mode == AutoresetMode.NEXT_STEP:
            self._is_resetting[index] = done
        elif self._autoreset_mode == AutoresetMode.DISABLED:
            done = self._read_row_mask(done, "its autoreset mode is DISABLED")
            if done.any():
                observations, info = self._reset_done_envs(env, done, info)
        self._write_observations(observations, info, out)

    def _verify_assumed_mode(self, info: dict, has_reset_outcome: Any) -> None:
        """Switch to SAME_STEP if `info` has one of its keys, and reject other signs of it."""
        if self._device is not None:
            from asyncrl.envs.device_validation import Violation

            violation = Violation(self._step_count, "step", _UNDECLARED_MODE)
            self._validator.add_check(violation, has_reset_outcome)
        elif has_reset_outcome.any():
            raise self._make_error("step", _UNDECLARED_MODE)
        if not _SAME_STEP_INFO_KEYS.isdisjoint(info):
            self._autoreset_mode, self._is_mode_assumed = AutoresetMode.SAME_STEP, False

    def _reset_done_envs(self, env: Any, done: np.ndarray, step_info: dict) -> tuple[Any, dict]:
        """Return all B observations, and an `info` with the merged masks if they come from it."""
        observations, reset_info = env.reset(options={"reset_mask": done})
        if ACTION_MASK not in self.spec.observations or self.spec.observations[ACTION_MASK].path:
            return observations, {}
        reset_masks, step_masks = (self._get_masks(None, info) for info in (reset_info, step_info))
        is_reset = to_array(done[:, None], self._device)
        return observations, {ACTION_MASK: self._xp.where(is_reset, reset_masks, step_masks)}

    def _aggregate_info(self, info: dict, done: Any, is_stepping: Any) -> None:
        if MASK_KEY in info and ACTION_MASK not in self.spec.observations:
            raise self._make_error(MASK_KEY, MASK_MISSING_AT_RESET)
        if isinstance(final_info := info.get("final_info"), dict) and final_info:
            self._info_aggregator.add_batch(INFO_PREFIX, info, ~done)  # done rows have been reset
            self._info_aggregator.add_batch(INFO_PREFIX, final_info, done)
        else:
            final_info = info
            self._info_aggregator.add_batch(INFO_PREFIX, info, is_stepping)
        if self._device is not None or done.any():
            self._info_aggregator.add_batch(FINAL_INFO_PREFIX, final_info, done)

    def _write_final_observations(
        self, observations: Any, info: dict, truncated: Any, out: Arrays
    ) -> None:
        if self._autoreset_mode == AutoresetMode.SAME_STEP:
            observations, info = info.get("final_obs"), info.get("final_info", {})
        for name, leaf in self.spec.observations.items():
            final = out[FINAL_PREFIX + name]
            try:
                if observations is None:  # the previous observation is the best approximation
                    final[...] = out[name]
                elif name == ACTION_MASK:
                    final[...] = self._get_masks(observations, info)
                elif _is_object_array(observations):
                    row_mask = self._read_row_mask(truncated, "final_obs is an object array")
                    for row in np.flatnonzero(row_mask).tolist():
                        (value,) = select_leaf(leaf, [observations[row]])
                        write_leaf(leaf, to_array(value, self._device)[None], final[row : row + 1])
                else:  # the other rows are undefined, and may fail validation
                    (values,) = select_leaf(leaf, [observations])
                    self._write_leaf(FINAL_PREFIX + name, leaf, values, out, truncated)
            except CONVERSION_ERRORS as error:
                raise self._make_error(FINAL_PREFIX + name, error) from None

    def _write_observations(self, observations: Any, info: dict, out: Arrays) -> None:
        for name, leaf in self.spec.observations.items():
            try:
                if name == ACTION_MASK:
                    out[name][...] = self._get_masks(observations, info)
                else:
                    self._write_leaf(name, leaf, select_leaf(leaf, [observations])[0], out)
            except CONVERSION_ERRORS as error:
                raise self._make_error(name, error) from None

    def _write_leaf(
        self, field: str, leaf: Leaf, values: Any, out: Arrays, row_mask: Any = True
    ) -> None:
        """Validate and write the rows of `values` that the [B] `row_mask` selects."""
        if self._device is not None:
            self._validator.write_leaf(self._step_count, field, leaf, values, out[field], row_mask)
        elif row_mask is True:
            write_leaf(leaf, values, out[field])
        else:
            rows = np.flatnonzero(row_mask).tolist()
            selected = out[field][rows]
            write_leaf(leaf, values[rows], selected)
            out[field][rows] = selected

    def _get_masks(self, observations: Any, info: dict) -> Any:
        """Return the [B, mask size] action masks. A row without one allows every action."""
        if ACTION_MASK in info:  # already flattened by `_reset_done_envs`
            return info[ACTION_MASK]
        leaf, actions = self.spec.observations[ACTION_MASK], self.spec.actions
        xp, device, env_count = self._xp, self._device, self._shard_size
        env_masks: Any = info.get(MASK_KEY)
        is_present = info.get(f"_{MASK_KEY}", True)
        if leaf.path and _is_object_array(observations):  # `final_obs`, None unless the row is done
            is_present = np.array([row is not None for row in observations])
            env_masks = np.fromiter((row and row[MASK_KEY] for row in observations), object)
        elif leaf.path:
            env_masks, is_present = observations[MASK_KEY], True
        if env_masks is None:
            return xp.ones((env_count, *leaf.shape), dtype=xp.bool, device=device)
        if _is_object_array(env_masks):
            is_present = self._read_row_mask(is_present, f"{MASK_KEY} is an object array")
            rows = np.flatnonzero(np.broadcast_to(is_present, env_count))
            masks = np.ones((env_count, *leaf.shape), bool)
            for row in rows:
                masks[row] = spaces.flatten_mask(actions, env_masks[row])
            return to_array(masks, device)
        masks = spaces.flatten_mask(actions, env_masks, (env_count,), device)
        if is_present is True:
            return masks
        return masks | xp.logical_not(to_array(is_present, device)).reshape(-1, 1)


def get_declared_autoreset_mode(name: str, env: Any) -> AutoresetMode | None:
    """Prefer the attribute of Gymnasium's vector envs, whose instances may share `metadata`."""
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if not isinstance(mode, AutoresetMode):
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is not None and mode not in AutoresetMode:
        raise OptionError(f"{name}: autoreset_mode must be a gymnasium AutoresetMode, not {mode!r}")
    return None if mode is None else AutoresetMode(mode)


def get_tensor_device(spec: EnvSpec, observations: Any) -> Any:
    """Return the device of a batch of `observations`, or None if they are not torch tensors."""
    (first_leaf,) = select_leaf(next(iter(spec.observations.values())), [observations])
    return get_device(first_leaf)


def _is_object_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == np.object_
