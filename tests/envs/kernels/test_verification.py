"""The comparison of two devices' kernels. Without a GPU, CPU kernels have faults injected."""

from dataclasses import replace

import pytest

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.kernels import verification
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.minigrid.simulator import make_simulator
from asyncrl.spec import TERMINATED, TRUNCATED
from asyncrl.utils.tensors import allocate_tensors

TASK = "MiniGrid-Empty-8x8-v0"  # its own time limit exceeds the length of a comparison


class FaultyKernelEnv(CpuKernelEnv):
    """Writes to tensors, as the CUDA launcher does, and calls `inject_fault` after each step."""

    def __init__(self, simulator, env_count, inject_fault):
        super().__init__(simulator, env_count)
        self.inject_fault = inject_fault

    def reset(self, seeds, out):
        super().reset(seeds, {name: tensor.numpy() for name, tensor in out.items()})

    def step(self, actions, out):
        arrays = {name: tensor.numpy() for name, tensor in out.items()}
        super().step(arrays, arrays)
        self.inject_fault(arrays | {"rng": self.states["rng"]})


@pytest.fixture
def replace_cuda_kernels(monkeypatch):
    def replace_kernels(inject_fault):
        def create_env(simulator, env_count, device):
            if device == "cpu":
                return CpuKernelEnv(simulator, env_count)
            return FaultyKernelEnv(simulator, env_count, inject_fault)

        def allocate_on_cpu(schema, row_count, _):
            return allocate_tensors(schema, row_count, "cpu")

        monkeypatch.setattr(verification, "create_kernel_env", create_env)
        monkeypatch.setattr(verification, "allocate_tensors", allocate_on_cpu)

    return replace_kernels


def test_equal_kernels_match_through_episode_ends(replace_cuda_kernels):
    seen_flags = set()
    replace_cuda_kernels(lambda arrays: seen_flags.update(arrays["done_flags"].tolist()))
    assert resolve_env("MiniGrid-Empty-5x5-v0", {}).find_cuda_mismatch() is None
    assert seen_flags >= {TERMINATED, TRUNCATED}


@pytest.mark.parametrize(
    ("name", "tolerance", "expected"),
    [
        ("reward", 0.5, "reward differs at step 1"),
        ("done_flags", 0.5, "done_flags differs at step 1"),
        ("obs.image", 0, "obs.image differs at step 1"),
        ("obs.image", 0.002, None),
        ("final_obs.image", 0, "final_obs.image differs at step 60"),
        ("rng", 0, "rng differs at step 130"),
    ],
)
def test_one_wrong_value_is_found_unless_tolerated(name, tolerance, expected, replace_cuda_kernels):
    def inject_fault(arrays):
        arrays[name].flat[0] += 1

    replace_cuda_kernels(inject_fault)
    assert verification.find_mismatch(make_simulator(TASK), tolerance) == expected


@pytest.mark.slow
def test_maze_tolerates_one_pixel_and_is_truncated(replace_cuda_kernels):
    def inject_fault(arrays):
        arrays["obs"][0, 0, 0] += 1
        arrays["final_obs"][:] += 1

    replace_cuda_kernels(inject_fault)
    assert resolve_env("dmlab_like", {}).find_cuda_mismatch() == "final_obs differs at step 60"


def test_emulator_is_compared_exactly_with_cuda_settings_and_short_episodes(monkeypatch):
    monkeypatch.setattr("asyncrl.envs.atari.simulator.make_simulator", lambda settings: settings)
    monkeypatch.setattr(verification, "find_mismatch", lambda settings: settings)
    env = resolve_env("ALE/Pong-v5", {})
    cuda_settings, _ = env.backends["cuda"].args
    assert env.find_cuda_mismatch() == replace(cuda_settings, max_num_frames_per_episode=240)


@pytest.mark.gpu
@pytest.mark.parametrize("env", [TASK, "dmlab_like", "ALE/Pong-v5"])
def test_cuda_kernels_match_cpu_kernels(env):
    pytest.importorskip("numba_cuda")
    assert resolve_env(env, {}).find_cuda_mismatch() is None
