"""The autoreset step and the argument types that the CPU and CUDA launchers share."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record, Simulator
from asyncrl.spec import DONE


@register_jitable
def step_with_autoreset(
    reset: Callable,
    step: Callable,
    render: Callable,
    env: Record,
    assets: np.ndarray,
    action: int,
    final_observation: np.ndarray,
    final_mask: int,
) -> tuple[float, int]:
    """Step `env`, reset it if the episode is done, and return the reward and the done flags.

    If a done flag is in `final_mask`, `final_observation` is rendered before the reset. That is
    rare, so on a GPU it is cheaper to render it on one thread than to launch another kernel in
    every step. The caller renders the next observation.
    """
    reward, done_flags = step(env, assets, action)
    if done_flags & final_mask:
        render(env, assets, final_observation, 0, 1)
    if done_flags & DONE:
        reset(env, assets)
    return reward, done_flags


def get_argument_types(simulator: Simulator) -> tuple[Any, ...]:
    """Return the Numba types of the [B] states, the assets and the [B, ...] observations."""
    (leaf,) = simulator.spec.observations.values()
    observations = np.empty((0, *leaf.shape), leaf.dtype)
    return tuple(map(numba.typeof, (simulator.initial_state, simulator.assets, observations)))
