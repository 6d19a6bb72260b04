"""Tests the CUDA launcher. Compilation to PTX needs no GPU."""

import copy
import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from toy_simulators import make_counter

from asyncrl.envs import maze
from asyncrl.envs.kernels.autoreset import get_argument_types
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.kernels.gym_api import KernelVectorEnv
from asyncrl.envs.minigrid import simulator as minigrid
from asyncrl.spec import FINAL_PREFIX, TRUNCATED, allocate_arrays

pytest.importorskip("numba_cuda")

from numba import cuda

from asyncrl.envs.kernels.cuda import (
    CudaKernelEnv,
    allocate_cuda_tensors,
    define_kernels,
    get_signatures,
)

HOPPER_CAPABILITY = 9, 0
ENV_COUNT = 70  # not a multiple of the block size
MAX_STEPS = 120


def make_short_maze(level="obstructed_goals_small"):
    simulator = maze.make_simulator(level)
    initial_state = simulator.initial_state.copy()
    initial_state["max_steps"] = MAX_STEPS
    return replace(simulator, initial_state=initial_state)


# Each factory with the fraction of observation values that may differ between devices. The GPU's
# fused multiply-add occasionally moves a ray of the maze to an adjacent texel.
SIMULATORS = {
    "goals": (make_short_maze, 0.002),
    "large": (partial(make_short_maze, "obstructed_goals_large"), 0.002),
    "apples": (partial(make_short_maze, "object_locations_small"), 0.002),
    "minigrid": (partial(minigrid.make_simulator, "MiniGrid-MemoryS7-v0", MAX_STEPS), 0),
}


def assert_matches(tensor, array, max_mismatch_fraction=0):
    assert np.count_nonzero(tensor.cpu().numpy() != array) <= max_mismatch_fraction * array.size


@pytest.mark.parametrize("name", ["goals", pytest.param("minigrid", marks=pytest.mark.slow)])
def test_kernels_compile_to_ptx_without_gpu(name, monkeypatch):
    device = SimpleNamespace(compute_capability=HOPPER_CAPABILITY)
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)
    make_simulator, _ = SIMULATORS[name]
    simulator = make_simulator()
    kernels = define_kernels(*simulator.functions, simulator.gpu_lane_count)
    signatures = get_signatures(*get_argument_types(simulator))
    for kernel, signature in zip(kernels, signatures, strict=True):
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=HOPPER_CAPABILITY)
        assert ".target sm_90" in ptx
        assert ".extern .func" not in ptx  # an unresolved symbol, such as an allocator


@pytest.mark.gpu
@pytest.mark.parametrize("name", SIMULATORS)
def test_cuda_env_trajectories_match_cpu(name):
    make_simulator, tolerance = SIMULATORS[name]
    simulator = make_simulator()
    (obs_name,) = simulator.spec.observations
    final_name = FINAL_PREFIX + obs_name
    (action_count,) = simulator.spec.actions["action"].counts
    cpu_env, cuda_env = CpuKernelEnv(simulator, ENV_COUNT), CudaKernelEnv(simulator, ENV_COUNT)
    arrays = allocate_arrays(simulator.spec.fields, ENV_COUNT)
    tensors = allocate_cuda_tensors(simulator.spec.fields, ENV_COUNT)
    rng = np.random.default_rng(0)
    seeds = rng.integers(1 << 64, size=ENV_COUNT, dtype=np.uint64)
    cpu_env.reset(seeds, arrays)
    cuda_env.reset(seeds, tensors)
    assert_matches(tensors[obs_name], arrays[obs_name], tolerance)

    total_reward = truncation_count = 0
    for _ in range(2 * MAX_STEPS + 10):
        arrays["action"][:] = rng.integers(action_count, size=ENV_COUNT)
        tensors["action"].copy_(torch.from_numpy(arrays["action"]))
        cpu_env.step(arrays, arrays)
        cuda_env.step(tensors, tensors)
        assert_matches(tensors["reward"], arrays["reward"])
        assert_matches(tensors["done_flags"], arrays["done_flags"])
        assert_matches(tensors[obs_name], arrays[obs_name], tolerance)
        truncated = np.flatnonzero(arrays["done_flags"] & TRUNCATED).tolist()
        assert_matches(tensors[final_name][truncated], arrays[final_name][truncated], tolerance)
        total_reward += arrays["reward"].sum()
        truncation_count += len(truncated)
    assert total_reward > 0 and truncation_count > 0
    np.testing.assert_array_equal(cuda_env.states["rng"], cpu_env.states["rng"])


@pytest.mark.gpu
def test_cuda_env_step_can_be_captured_in_graph():
    """Capture fails if `step` synchronizes, and omits kernels that are on another stream."""
    eager_env, graph_env = (CudaKernelEnv(make_short_maze(), ENV_COUNT) for _ in range(2))
    expected, actual = (allocate_cuda_tensors(maze.SPEC.fields, ENV_COUNT) for _ in range(2))
    for env, tensors in (eager_env, expected), (graph_env, actual):
        tensors["action"].fill_(maze.Action.FORWARD_LEFT.value)
        env.reset(np.arange(ENV_COUNT, dtype=np.uint64), tensors)
        env.step(tensors, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph_env.step(actual, actual)
    for _ in range(5):
        eager_env.step(expected, expected)
        graph.replay()
    assert (graph_env.states["step_count"] == 6).all()
    assert torch.equal(actual["obs"], expected["obs"])


@pytest.mark.gpu
def test_cuda_env_rejects_tensor_with_invalid_layout():
    env = CudaKernelEnv(make_short_maze(), ENV_COUNT)
    tensors = allocate_cuda_tensors(maze.SPEC.fields, ENV_COUNT)
    env.reset(np.arange(ENV_COUNT, dtype=np.uint64), tensors)
    actions = tensors["action"].zero_()
    for invalid_actions in actions.int(), actions.cpu(), actions[1:], actions.repeat(2)[::2]:
        with pytest.raises(ValueError, match="action must be a contiguous CUDA tensor"):
            env.step({"action": invalid_actions}, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_on_cuda_matches_cpu_through_resets_and_copies(mode):
    cpu_envs, cuda_envs = (
        KernelVectorEnv(make_counter, 5, device, autoreset_mode=mode) for device in ("cpu", "cuda")
    )
    assert_matches(cuda_envs.reset(seed=range(5))[0], cpu_envs.reset(seed=range(5))[0])
    for actions in np.random.default_rng(0).integers(2, size=(20, 5)):
        cuda_envs = pickle.loads(pickle.dumps(copy.deepcopy(cuda_envs)))
        arrays, tensors = cpu_envs.step(actions)[:4], cuda_envs.step(actions)[:4]
        for tensor, array in zip(tensors, arrays, strict=True):
            assert_matches(tensor, array)
        if mode is AutoresetMode.DISABLED:
            obs, _ = cuda_envs.reset(options={"reset_mask": tensors[2] | tensors[3]})
            assert_matches(obs, cpu_envs.reset(options={"reset_mask": arrays[2] | arrays[3]})[0])


@pytest.mark.gpu
def test_vector_env_returns_cuda_tensors():
    cpu_envs, cuda_envs = (KernelVectorEnv(make_short_maze, 4, name) for name in ("cpu", "cuda"))
    assert_matches(cuda_envs.reset(seed=0)[0], cpu_envs.reset(seed=0)[0], 0.01)
    actions = np.arange(4)
    for _ in range(MAX_STEPS):
        *arrays, cpu_info = cpu_envs.step(actions)
        *tensors, cuda_info = cuda_envs.step(actions)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.is_cuda
        assert_matches(tensor, array, 0.01)
    assert cuda_info["_final_obs"].all()
    assert_matches(cuda_info["final_obs"], cpu_info["final_obs"], 0.01)
    with pytest.raises(ValueError, match="action 9 is not in 0 to 8"):
        cuda_envs.step(torch.full((4,), 9, device="cuda"))
