"""Compares a simulator's CUDA kernels with its CPU kernels."""

from dataclasses import replace

import numpy as np
import torch

from asyncrl.envs.kernels.factory import create_kernel_env
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.spec import FINAL_PREFIX, TRUNCATED, Arrays, allocate_arrays
from asyncrl.utils.tensors import allocate_tensors

MAX_EPISODE_STEPS = 60
_STEP_COUNT = 2 * MAX_EPISODE_STEPS + 10
_ENV_COUNT = 70  # not a multiple of the block size


def find_mismatch(simulator: Simulator, tolerance: float = 0, device: str = "cuda") -> str | None:
    """Step both kernels with equal seeds and actions. Describe their first difference, if any.

    Args:
        simulator: A `max_steps` field of its state is lowered to `MAX_EPISODE_STEPS`. Without one,
            it should truncate its episodes by then, so that resets are compared too.
        tolerance: The fraction of a step's observation values that may differ.
        device: The device whose kernels are compared with the CPU's.
    """
    simulator, spec = _limit_episode_steps(simulator), simulator.spec
    (observation_name,) = spec.observations
    (action_count,) = spec.actions["action"].counts
    envs = create_kernel_env(simulator, _ENV_COUNT, device)
    reference_envs = create_kernel_env(simulator, _ENV_COUNT, "cpu")
    actual = allocate_tensors(spec.fields, _ENV_COUNT, device)
    expected = allocate_arrays(spec.fields, _ENV_COUNT)
    rng = np.random.default_rng(0)
    seeds = rng.integers(1 << 64, size=_ENV_COUNT, dtype=np.uint64)
    envs.reset(seeds, actual)
    reference_envs.reset(seeds, expected)
    for step_index in range(_STEP_COUNT + 1):
        if step_index:
            expected["action"][:] = rng.integers(action_count, size=_ENV_COUNT)
            actual["action"].copy_(torch.from_numpy(expected["action"]))
            envs.step(actual, actual)
            reference_envs.step(expected, expected)
        if name := _find_unequal_field(actual, expected, observation_name, tolerance):
            return f"{name} differs at step {step_index}"
    if not np.array_equal(envs.states["rng"], reference_envs.states["rng"]):
        return f"rng differs at step {_STEP_COUNT}"
    return None


def _limit_episode_steps(simulator: Simulator) -> Simulator:
    state = simulator.initial_state.copy()
    if "max_steps" in (state.dtype.names or ()):
        state["max_steps"] = np.minimum(state["max_steps"], MAX_EPISODE_STEPS)
    return replace(simulator, initial_state=state)


def _find_unequal_field(
    actual: Arrays, expected: Arrays, observation_name: str, tolerance: float
) -> str | None:
    final_name = FINAL_PREFIX + observation_name
    tolerances = {"done_flags": 0, "reward": 0, observation_name: tolerance, final_name: tolerance}
    for name, max_fraction in tolerances.items():
        rows = expected["done_flags"] & TRUNCATED != 0 if name == final_name else slice(None)
        is_unequal = actual[name].cpu().numpy()[rows] != expected[name][rows]
        if np.count_nonzero(is_unequal) > max_fraction * is_unequal.size:
            return name
    return None
