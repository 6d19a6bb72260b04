"""Adds what Gymnasium's API needs to a launcher: spaces, autoreset modes and partial resets."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from asyncrl.envs.kernels.factory import create_kernel_env
from asyncrl.envs.kernels.simulator import Simulator, validate_count
from asyncrl.errors import make_unknown_name_error
from asyncrl.spec import DONE, FINAL_PREFIX, Arrays, Leaf, Schema, allocate_arrays

FRAMES_PER_SECOND = 60


class KernelEnvBatch:
    """B envs, whose values are NumPy arrays on the CPU and torch tensors on CUDA.

    A launcher resets an env in the step that ends its episode. In the other autoreset modes, the
    batch shows that env's final observation until the next step or reset.
    """

    def __init__(
        self,
        simulator: Simulator,
        env_count: int,
        device: str,
        render_mode: str | None,
        autoreset_mode: AutoresetMode = AutoresetMode.SAME_STEP,
    ) -> None:
        spec = simulator.spec
        ((self._observation_name, self._leaf),) = spec.observations.items()
        self.observation_space = _build_space(self._leaf)
        self.action_space: spaces.Discrete = spaces.Discrete(spec.actions["action"].counts[0])
        render_modes = ["rgb_array"] if self._leaf.kind == "image" or simulator.draw_frame else []
        fps = FRAMES_PER_SECOND // spec.frames_per_step
        self.metadata: dict[str, Any] = {"render_modes": render_modes, "render_fps": fps}
        if render_mode not in (None, *render_modes):
            raise make_unknown_name_error("render mode", str(render_mode), render_modes)
        validate_count("num_envs", env_count)
        self._simulator, self._env_count, self._device = simulator, int(env_count), device
        self._autoreset_mode = autoreset_mode
        self.has_reset = False
        self.envs: Any = create_kernel_env(simulator, self._env_count, device, final_mask=DONE)
        self._allocate, self._convert_actions = _get_device_functions(device)
        self._out = self._allocate(spec.step_fields | spec.final_fields, self._env_count)
        self._pending_indices: Any = ()  # of the envs whose reset is not yet visible

    def unflatten(self, obs: Any) -> Any:
        """Nest the array `obs` in dicts, to match `observation_space`."""
        for key in reversed(self._leaf.path):
            obs = {key: obs}
        return obs

    def reset(self, generator: np.random.Generator, reseed: bool = True) -> Any:
        """Start a new episode in every env, and return the [B, ...] observations.

        If `reseed` is true, and in the first reset, the envs are reinitialized with seeds from
        `generator`. Otherwise they keep the state that persists across episodes.
        """
        seeds = draw_seeds(generator, self._env_count) if reseed or not self.has_reset else None
        self.envs.reset(seeds, self._out)
        self._out["done_flags"][:] = 0
        self.has_reset, self._pending_indices = True, ()
        return self.get_observations()

    def reset_envs(self, indices: np.ndarray, seeds: np.ndarray | None) -> None:
        """Reset only the [N] envs `indices`. [N] uint64 `seeds` also reinitialize them."""
        if not self.has_reset:
            raise gymnasium.error.ResetNeeded("reset all envs before using options['reset_mask']")
        if not len(indices):
            return
        subset: Any = create_kernel_env(self._simulator, len(indices), self._device)
        out = self._allocate(self._simulator.spec.step_fields, len(indices))
        subset.state_bytes[:] = self.envs.state_bytes[indices]
        subset.reset(seeds, out)
        self.envs.state_bytes[indices] = subset.state_bytes
        self._out[self._observation_name][indices] = out[self._observation_name]
        self._out["done_flags"][indices] = 0
        self._update_pending_indices()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any]:
        """Apply [B] `actions`. Return observations, final observations, rewards and done flags.

        The next step overwrites the final observations. The other arrays belong to the caller.
        """
        if not self.has_reset:
            raise gymnasium.error.ResetNeeded("call reset before step")
        out, inputs = self._out, {"action": self._validate_actions(actions)}
        if not len(self._pending_indices):
            self.envs.step(inputs, out)
        elif self._autoreset_mode is AutoresetMode.NEXT_STEP:
            self._step_except(self._pending_indices, inputs)
        else:
            raise gymnasium.error.ResetNeeded(
                f"env {int(self._pending_indices[0])} is done and autoreset_mode is Disabled; "
                "call reset(options={'reset_mask': terminated | truncated})"
            )
        self._update_pending_indices()
        final_obs = out[FINAL_PREFIX + self._observation_name]
        return self.get_observations(), final_obs, _copy(out["reward"]), _copy(out["done_flags"])

    def get_observations(self) -> Any:
        """Return a copy of the latest [B, ...] observations."""
        obs = _copy(self._out[self._observation_name])
        if len(indices := self._pending_indices):
            obs[indices] = self._out[FINAL_PREFIX + self._observation_name][indices]
        return obs

    def draw_frames(self) -> tuple[np.ndarray, ...]:
        """Return an RGB array of each env's latest observation."""
        if not self.has_reset:
            raise gymnasium.error.ResetNeeded("call reset before render")
        obs = self.get_observations()
        rows = obs if self._device == "cpu" else obs.cpu().numpy()
        return tuple(map(self._simulator.draw_frame or np.copy, rows))

    def _update_pending_indices(self) -> None:
        if self._autoreset_mode is not AutoresetMode.SAME_STEP:
            indices = (self._out["done_flags"] & DONE).nonzero()
            self._pending_indices = indices[0] if self._device == "cpu" else indices[:, 0]

    def _step_except(self, indices: Any, inputs: Arrays) -> None:
        """Step all envs, then undo the step of the envs `indices`."""
        state_bytes, obs = self.envs.state_bytes, self._out[self._observation_name]
        saved_rows = state_bytes[indices], obs[indices]
        self.envs.step(inputs, self._out)
        state_bytes[indices], obs[indices] = saved_rows
        self._out["reward"][indices] = self._out["done_flags"][indices] = 0

    def _validate_actions(self, values: Any) -> Any:
        actions, max_action = self._convert_actions(values), int(self.action_space.n) - 1
        if actions is None or actions.shape != (self._env_count,):
            raise ValueError(f"expected {self._env_count} integer action(s), not {values!r}")
        if (is_invalid := (actions < 0) | (actions > max_action)).any():
            raise ValueError(f"action {int(actions[is_invalid][0])} is not in 0 to {max_action}")
        return actions


def draw_seeds(generator: np.random.Generator, count: int) -> np.ndarray:
    return generator.integers(1 << 64, size=count, dtype=np.uint64)


def _copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else values.clone()


def _get_device_functions(device: str) -> tuple[Callable[[Schema, int], Arrays], Callable]:
    """Return the functions that allocate outputs and convert actions for `device`."""
    if device == "cpu":
        return allocate_arrays, _convert_actions
    from asyncrl.envs.kernels import cuda  # torch is slow to import

    return cuda.allocate_cuda_tensors, cuda.convert_actions


def _convert_actions(values: Any) -> np.ndarray | None:
    actions = np.asarray(values)
    return actions.astype(np.int64) if actions.dtype.kind in "iu" else None


def _build_space(leaf: Leaf) -> spaces.Space:
    dtype = np.dtype(leaf.dtype)
    low: Any
    high: Any
    if leaf.low:
        low, high = (np.array(bound, dtype).reshape(leaf.shape) for bound in (leaf.low, leaf.high))
    elif dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    space: spaces.Space = spaces.Box(low, high, leaf.shape, dtype.type)
    for key in reversed(leaf.path):
        space = spaces.Dict({str(key): space})
    return space
