from types import SimpleNamespace

import numba
import pytest

from asyncrl.envs.minigrid.dynamics import step
from asyncrl.envs.minigrid.layouts import reset
from asyncrl.envs.minigrid.observation import render_observation
from asyncrl.envs.minigrid.state import STATE

HOPPER_CAPABILITY = 9, 0


@pytest.mark.slow
def test_simulator_compiles_to_ptx_without_allocations(monkeypatch):
    pytest.importorskip("numba_cuda")
    from numba import cuda

    def step_all(envs, assets, actions, rewards, done_flags, images):
        i = cuda.grid(1)
        rewards[i], done_flags[i] = step(envs[i], assets, actions[i])
        if done_flags[i]:
            reset(envs[i], assets)
        render_observation(envs[i], assets, images[i], 0, 1)

    device = SimpleNamespace(compute_capability=HOPPER_CAPABILITY)
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)
    signature = (
        numba.from_dtype(STATE)[::1],
        numba.uint8[:, ::1],
        numba.int64[::1],
        numba.float32[::1],
        numba.uint8[::1],
        numba.uint8[:, :, :, ::1],
    )
    ptx, _ = cuda.compile_ptx(step_all, signature, cc=HOPPER_CAPABILITY)
    assert ".target sm_90" in ptx
    assert "NRT_" not in ptx  # Numba's allocator
