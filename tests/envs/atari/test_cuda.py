"""The emulator's CUDA kernels. Compiling them needs no GPU."""

import re
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from asyncrl.envs.atari.settings import Settings
from asyncrl.envs.atari.simulator import make_simulator
from asyncrl.envs.kernels.autoreset import get_argument_types
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.spec import TRUNCATED, allocate_arrays

pytest.importorskip("numba_cuda")

from cuda.bindings import nvjitlink
from numba import cuda

from asyncrl.envs.kernels.cuda import (
    CudaKernelEnv,
    allocate_cuda_tensors,
    define_kernels,
    get_signatures,
)

HOPPER_CAPABILITY = 9, 0
ENV_COUNT = 70  # not a multiple of the warp size


def get_ptxas_report(ptx):
    """Return the `ptxas -v` log for `ptx`."""
    linker = nvjitlink.create(2, ["-arch=sm_90", "-verbose"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "kernel")
    nvjitlink.complete(linker)
    log = bytearray(nvjitlink.get_info_log_size(linker))
    nvjitlink.get_info_log(linker, log)
    nvjitlink.destroy(linker)
    return log.decode()


@pytest.mark.slow
def test_kernels_compile_for_hopper_within_512_stack_bytes(monkeypatch):
    device = SimpleNamespace(compute_capability=HOPPER_CAPABILITY)
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)
    simulator = make_simulator(Settings("pong", channels_last=True))
    kernels = define_kernels(*simulator.functions, simulator.gpu_lane_count)
    signatures = get_signatures(*get_argument_types(simulator))
    for name in "step", "render":  # a step includes a reset
        kernel, signature = getattr(kernels, name), getattr(signatures, name)
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=HOPPER_CAPABILITY)
        assert ".extern .func" not in ptx
        assert "fma." not in ptx  # an FMA would round some pixels differently from the CPU
        report = get_ptxas_report(ptx)
        assert max(map(int, re.findall(r"(\d+) (?:bytes )?stack", report))) <= 512


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("game", "cached_resets", "envs_per_warp"),
    [("pong", True, None), ("breakout", True, 32), ("jamesbond", False, 5), ("enduro", True, 32)],
)
def test_cuda_states_match_cpu_states(game, cached_resets, envs_per_warp):
    kwargs = {
        "max_num_frames_per_episode": 240,
        "life_loss": True,
        "life_fire_steps": 2,
        "channels_last": True,
    }
    simulator = make_simulator(Settings(game, 4, 0.25, cached_resets=cached_resets, **kwargs))
    cpu_envs = CpuKernelEnv(simulator, ENV_COUNT)
    cuda_envs = CudaKernelEnv(simulator, ENV_COUNT, envs_per_warp=envs_per_warp)
    arrays = allocate_arrays(simulator.spec.fields, ENV_COUNT)
    tensors = allocate_cuda_tensors(simulator.spec.fields, ENV_COUNT)
    rng, truncation_count = np.random.default_rng(0), 0
    tensors["final_obs"].zero_()
    cpu_envs.reset(np.arange(ENV_COUNT, dtype=np.uint64), arrays)
    cuda_envs.reset(np.arange(ENV_COUNT, dtype=np.uint64), tensors)
    action_count = simulator.spec.actions["action"].counts[0]
    for _ in range(130):
        arrays["action"][:] = rng.integers(action_count, size=ENV_COUNT)
        tensors["action"].copy_(torch.from_numpy(arrays["action"]))
        cpu_envs.step(arrays, arrays)
        cuda_envs.step(tensors, tensors)
        for name, array in arrays.items():
            assert np.array_equal(tensors[name].cpu().numpy(), array), name
        truncation_count += np.count_nonzero(arrays["done_flags"] & TRUNCATED)
    assert truncation_count > 0
    assert (cuda_envs.states == cpu_envs.states).all()


@pytest.mark.gpu
@pytest.mark.parametrize("obs_type", ["stack", "ram", "rgb"])
def test_cuda_vector_env_returns_tensors_that_match_cpu(obs_type):
    kwargs = {"obs_type": obs_type, "cached_resets": True, "max_num_frames_per_episode": 40}
    cpu_envs, cuda_envs = (
        gymnasium.make_vec("asyncrl:asyncrl/Breakout-v5", 4, device=device, **kwargs)
        for device in ("cpu", "cuda")
    )
    assert np.array_equal(cuda_envs.reset(seed=0)[0].cpu(), cpu_envs.reset(seed=0)[0])
    for _ in range(15):
        *arrays, cpu_info = cpu_envs.step(np.arange(4))
        *tensors, cuda_info = cuda_envs.step(torch.arange(4, device="cuda"))
        for tensor, array in zip(
            [*tensors, *cuda_info.values()], [*arrays, *cpu_info.values()], strict=True
        ):
            assert tensor.is_cuda
            assert np.array_equal(tensor.cpu(), array)
