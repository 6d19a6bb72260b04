"""Selects the launcher for a device."""

from typing import TYPE_CHECKING

from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.errors import make_unknown_name_error
from asyncrl.spec import TRUNCATED

if TYPE_CHECKING:
    from asyncrl.envs.kernels.cuda import CudaKernelEnv


def create_kernel_env(
    simulator: Simulator, env_count: int, device: str, final_mask: int = TRUNCATED
) -> CpuKernelEnv | CudaKernelEnv:
    """Return a `VecEnv` on `device`, which is "cpu" or "cuda". See `CpuKernelEnv`."""
    if device == "cpu":
        return CpuKernelEnv(simulator, env_count, final_mask)
    if device == "cuda":
        from asyncrl.envs.kernels.cuda import CudaKernelEnv  # torch is slow to import

        return CudaKernelEnv(simulator, env_count, final_mask)
    raise make_unknown_name_error("device", str(device), ("cpu", "cuda"))
