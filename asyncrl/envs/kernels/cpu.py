"""The CPU launcher, which steps a simulator's envs sequentially on one core."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from numba import types

from asyncrl.envs.kernels.autoreset import get_argument_types, step_with_autoreset
from asyncrl.envs.kernels.jit import KERNEL_COMPILER, compile_cached
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.spec import FINAL_PREFIX, TRUNCATED, Arrays

_ROW_COUNT_ERROR = "arrays must have one row for each env"

# Simulators do not allocate, so reference counting is disabled.
_jit = partial(numba.njit, _nrt=False, pipeline_class=KERNEL_COMPILER)


class CpuKernelEnv:
    """A `VecEnv` over NumPy arrays.

    A step writes an env's `final_` observation if one of its done flags is in `final_mask`.

    Attributes:
        states: [env_count] state records, which the kernels update in place.
    """

    def __init__(self, simulator: Simulator, env_count: int, final_mask: int = TRUNCATED) -> None:
        self.spec = simulator.spec
        self.states = np.repeat(simulator.initial_state, env_count)
        self._simulator = simulator
        self._assets = simulator.assets
        self._final_mask = final_mask
        (self._observation_name,) = self.spec.observations
        argument_types = get_argument_types(simulator)
        self._reset, self._step = _compile_kernels(*simulator.functions, *argument_types)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the compiled kernels from the cache, instead of serializing them."""
        return type(self), (self._simulator, len(self.states), self._final_mask), self.state_bytes

    def __setstate__(self, state_bytes: np.ndarray) -> None:
        self.state_bytes[:] = state_bytes

    @property
    def state_bytes(self) -> np.ndarray:
        """A writable [env_count, record size] uint8 view of the state records."""
        return self.states.view(np.uint8).reshape(len(self.states), -1)

    def get_state_field(self, name: str) -> np.ndarray:
        """Return an [env_count, ...] copy of the state field `name`."""
        return self.states[name].copy()

    def reset(self, seeds: np.ndarray | None, out: Arrays) -> None:
        """Start new episodes. If `seeds` is None, the state records are not reinitialized."""
        if seeds is not None:
            self.states[:] = self._simulator.initial_state
            self.states["rng"] = seeds
        self._reset(self.states, self._assets, out[self._observation_name])

    def step(self, actions: Arrays, out: Arrays) -> None:
        name = self._observation_name
        outputs = out["reward"], out["done_flags"], out[name], out[FINAL_PREFIX + name]
        self._step(self.states, self._assets, actions["action"], *outputs, self._final_mask)

    def close(self) -> None:
        pass


@cache
def _compile_kernels(
    reset: Callable, step: Callable, render: Callable, *argument_types: Any
) -> tuple[Callable, Callable]:
    def reset_all(envs: Any, assets: Any, obs: Any) -> None:
        if len(obs) != len(envs):
            raise ValueError(_ROW_COUNT_ERROR)
        for i in range(len(envs)):
            reset(envs[i], assets)
            render(envs[i], assets, obs[i], 0, 1)

    def step_all(
        envs: Any,
        assets: Any,
        actions: Any,
        rewards: Any,
        done_flags: Any,
        obs: Any,
        final_obs: Any,
        final_mask: int,
    ) -> None:
        for row_count in len(actions), len(rewards), len(done_flags), len(obs), len(final_obs):
            if row_count != len(envs):
                raise ValueError(_ROW_COUNT_ERROR)
        for i in range(len(envs)):
            rewards[i], done_flags[i] = step_with_autoreset(
                reset, step, render, envs[i], assets, actions[i], final_obs[i], final_mask
            )
            render(envs[i], assets, obs[i], 0, 1)

    states_type, assets_type, obs_type = argument_types
    input_types = states_type, assets_type, types.Array(types.int64, 1, "A", readonly=True)
    output_types = types.float32[:], types.uint8[:], obs_type, obs_type
    target = f"{get_host_cpu_name()} {get_host_cpu_features().flatten()}"
    return (
        compile_cached(_jit, reset_all, argument_types, target),
        compile_cached(_jit, step_all, (*input_types, *output_types, types.int64), target),
    )
