"""Adapts a simulator to Gymnasium's `Env` and `VectorEnv`, for use without the trainer."""

from collections.abc import Callable, Sequence
from numbers import Integral
from pkgutil import resolve_name
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from asyncrl.envs.kernels.batch import FRAMES_PER_SECOND, KernelEnvBatch, draw_seeds
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.errors import make_unknown_name_error
from asyncrl.spec import TERMINATED, TRUNCATED
from asyncrl.utils.arrays import to_numpy

type SimulatorFactory = str | Callable[..., Simulator]
"""A function that returns a simulator, or its import path as `module:function`."""

type VectorSeed = int | Sequence[int | None] | np.ndarray | None
"""One seed for the batch, or one per env, or one per env that is reset."""


class KernelEnv(gymnasium.Env):
    """A single env on the CPU. `kwargs` are passed to the `simulator` factory."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}  # noqa: RUF012

    def __init__(
        self, simulator: SimulatorFactory, render_mode: str | None = None, **kwargs: Any
    ) -> None:
        self._batch = KernelEnvBatch(
            _run_factory(simulator, kwargs), 1, "cpu", render_mode, AutoresetMode.NEXT_STEP
        )
        self.observation_space = self._batch.observation_space
        self.action_space = self._batch.action_space
        self.metadata = self._batch.metadata
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._batch.unflatten(self._batch.reset(self.np_random)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, rewards, done_flags = self._batch.step(np.asarray(action)[None])
        terminated, truncated = bool(done_flags[0] & TERMINATED), bool(done_flags[0] & TRUNCATED)
        return self._batch.unflatten(obs[0]), float(rewards[0]), terminated, truncated, {}

    def render(self) -> Any:
        return self._batch.draw_frames()[0] if self.render_mode else None


class KernelVectorEnv(gymnasium.vector.VectorEnv):
    """A vector env with any autoreset mode. With `device="cuda"` it returns torch tensors.

    In every mode, `info["final_obs"]` contains the final observations where `info["_final_obs"]` is
    true. It is a [num_envs, ...] batch whose other rows are undefined, or, with same-step autoreset
    on the CPU, an object array as in Gymnasium. On the CPU it is present only if an episode ended.
    """

    metadata = KernelEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        simulator: SimulatorFactory,
        num_envs: int = 1,
        device: str = "cpu",
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **kwargs: Any,
    ) -> None:
        mode, self.device = parse_autoreset_mode(autoreset_mode), str(device)
        self._batch = KernelEnvBatch(
            _run_factory(simulator, kwargs), num_envs, self.device, render_mode, mode
        )
        self.num_envs, self.render_mode = int(num_envs), render_mode
        self.single_observation_space = self._batch.observation_space
        self.single_action_space = self._batch.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = self._batch.metadata | {"autoreset_mode": mode}

    def reset(
        self, *, seed: VectorSeed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs that the [num_envs] `options["reset_mask"]` selects, by default all.

        With a sequence of seeds, an env starts the episode that a single env starts with its seed.
        """
        indices = self._parse_reset_mask((options or {}).get("reset_mask"))
        is_batch_seed, is_complete = _is_batch_seed(seed), len(indices) == self.num_envs
        if is_batch_seed:
            super().reset(seed=_validate_seed(seed))
        if is_complete and is_batch_seed:
            return self._batch.unflatten(self._batch.reset(self.np_random, seed is not None)), {}
        seeds = self._get_env_seeds(seed, indices)
        if is_complete and not self._batch.has_reset:
            self._batch.reset(self.np_random)
        self._batch.reset_envs(np.array([*seeds], int), np.array([*seeds.values()], np.uint64))
        self._batch.reset_envs(np.setdiff1d(indices, [*seeds]), None)
        return self._batch.unflatten(self._batch.get_observations()), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, final_obs, rewards, done_flags = self._batch.step(actions)
        terminated, truncated = done_flags & TERMINATED != 0, done_flags & TRUNCATED != 0
        info = self._build_final_info(final_obs, terminated | truncated)
        return self._batch.unflatten(obs), rewards, terminated, truncated, info

    def render(self) -> Any:
        return self._batch.draw_frames() if self.render_mode else None

    def _parse_reset_mask(self, reset_mask: Any) -> np.ndarray:
        """Return the indices of the envs to reset. `reset_mask` may be a tensor on any device."""
        if reset_mask is None:
            return np.arange(self.num_envs)
        mask = to_numpy(reset_mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(
                f"options['reset_mask'] must have dtype bool and shape ({self.num_envs},), "
                f"not {mask.dtype} and {mask.shape}"
            )
        return np.flatnonzero(mask)

    def _get_env_seeds(self, seed: Any, indices: np.ndarray) -> dict[int, np.uint64]:
        """Return the launcher's seed for each env of `indices` that `seed` reinitializes."""
        if seed is None:
            return {}
        if _is_batch_seed(seed):
            batch_seeds = draw_seeds(self.np_random, self.num_envs)
            return {index: batch_seeds[index] for index in indices}
        if len(seed) not in (self.num_envs, len(indices)):
            raise ValueError(f"seed must have num_envs={self.num_envs} values, not {len(seed)}")
        values = [seed[index] for index in indices] if len(seed) == self.num_envs else seed
        return {
            index: draw_seeds(seeding.np_random(_validate_seed(value))[0], 1)[0]
            for index, value in zip(indices, values, strict=True)
            if value is not None
        }

    def _build_final_info(self, final_obs: Any, done: Any) -> dict[str, Any]:
        """Return the `info` entries for the rows of `final_obs` where the [B] `done` is true."""
        if self.device == "cuda":
            nested_obs = self._batch.unflatten(final_obs.clone())
        elif not len(indices := done.nonzero()[0]):
            return {}
        elif self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            nested_obs = np.full(self.num_envs, None)
            for i in indices:
                nested_obs[i] = self._batch.unflatten(final_obs[i].copy())
        else:  # the array conversion wrappers reject object arrays
            done_rows_only = np.zeros(final_obs.shape, final_obs.dtype)
            done_rows_only[indices] = final_obs[indices]
            nested_obs = self._batch.unflatten(done_rows_only)
        return {"final_obs": nested_obs, "_final_obs": done, "final_info": {}, "_final_info": done}


def parse_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        names = [member.value for member in AutoresetMode]
        raise make_unknown_name_error("autoreset_mode", str(mode), names) from None


def _is_batch_seed(seed: Any) -> bool:
    return np.ndim(seed) == 0


def _validate_seed(seed: Any) -> int | None:
    """Gymnasium rejects NumPy integers."""
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ValueError(f"seed must be a non-negative integer or None, not {seed!r}")
    return None if seed is None else int(seed)


def _run_factory(factory: SimulatorFactory, kwargs: dict[str, Any]) -> Simulator:
    return (resolve_name(factory) if isinstance(factory, str) else factory)(**kwargs)
