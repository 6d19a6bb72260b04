"""The CUDA launcher, which steps each env on one thread and renders it on several."""

import warnings
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda, types

from asyncrl.envs.kernels.autoreset import get_argument_types, step_with_autoreset
from asyncrl.envs.kernels.jit import compile_cached
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.errors import OptionError
from asyncrl.spec import FINAL_PREFIX, TRUNCATED, Arrays, Schema
from asyncrl.utils.tensors import allocate_empty_tensors

WARP_SIZE = 32
BLOCK_SIZE = 64  # a small multiple of WARP_SIZE, so that a batch occupies every multiprocessor
_WARPS_PER_MULTIPROCESSOR = 8  # two per warp scheduler, which run with little contention


class Kernels(NamedTuple):
    """One value per kernel, such as its function, signature or thread count."""

    reset: Any
    step: Any
    render: Any


class CudaKernelEnv:
    """A `VecEnv` over contiguous tensors on torch's current device.

    `step` enqueues kernels on torch's current stream and never synchronizes with the GPU.

    Args:
        final_mask: A step writes an env's `final_` observation if one of these done flags is set.
        envs_per_warp: Number of active lanes in each warp of the step kernel. The default is
            `WARP_SIZE`, or fewer if `simulator.is_divergent` and `env_count` does not fill the GPU.
    """

    def __init__(
        self,
        simulator: Simulator,
        env_count: int,
        final_mask: int = TRUNCATED,
        envs_per_warp: int | None = None,
    ) -> None:
        _require_cuda()
        self.envs_per_warp = envs_per_warp or _select_envs_per_warp(simulator, env_count)
        if not 1 <= self.envs_per_warp <= WARP_SIZE:
            raise OptionError(f"envs_per_warp must be from 1 to {WARP_SIZE}, not {envs_per_warp}")
        self.spec = simulator.spec
        self._simulator, self._env_count = simulator, env_count
        self._lane_count = simulator.gpu_lane_count
        self._step_options = final_mask, self.envs_per_warp
        (self._observation_name,) = self.spec.observations
        self._layouts = {
            name: ((env_count, *field.shape), np.dtype(field.dtype), getattr(torch, field.dtype))
            for name, field in self.spec.fields.items()
        }
        # Torch owns all memory: Numba's deferred deallocation could invalidate a graph capture.
        self._initial_state_bytes, _ = _copy_to_device(simulator.initial_state)
        self._state_bytes = self._initial_state_bytes.repeat(env_count)
        state_dtype = simulator.initial_state.dtype
        self._states = _wrap_device_pointer(self._state_bytes.data_ptr(), (env_count,), state_dtype)
        self._asset_bytes, self._assets = _copy_to_device(simulator.assets)
        argument_types = get_argument_types(simulator)
        self._kernels = _compile_kernels(*simulator.functions, self._lane_count, *argument_types)
        self._kernels_by_stream: dict[int, Kernels] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs its own Numba views, which contain device pointers."""
        return type(self), (self._simulator, self._env_count, *self._step_options), self.state_bytes

    def __setstate__(self, state_bytes: torch.Tensor) -> None:
        self.state_bytes.copy_(state_bytes)

    @property
    def state_bytes(self) -> torch.Tensor:
        """A writable [env_count, record size] uint8 view of the state records."""
        return self._state_bytes.view(self._env_count, -1)

    @property
    def states(self) -> np.ndarray:
        """A host copy of the [env_count] state records."""
        return self._state_bytes.cpu().numpy().view(self._states.dtype)

    def get_state_field(self, name: str) -> torch.Tensor:
        """Return an [env_count] device copy of the scalar state field `name`."""
        dtype = getattr(torch, self._states.dtype[name].name)
        return self._get_field_bytes(name).clone().flatten().view(dtype)

    def reset(self, seeds: np.ndarray | None, out: Arrays) -> None:
        """Start new episodes. If `seeds` is None, the state records are not reinitialized."""
        obs = self._as_device_array(out, self._observation_name)
        if seeds is not None:
            self.state_bytes[:] = self._initial_state_bytes
            seed_bytes, _ = _copy_to_device(np.full(self._env_count, seeds, np.uint64))
            self._get_field_bytes("rng")[:] = seed_bytes.view(self._env_count, -1)
        kernels = self._configure_kernels()
        kernels.reset(self._states, self._assets)
        kernels.render(self._states, self._assets, obs)

    def step(self, actions: Arrays, out: Arrays) -> None:
        action_array = self._as_device_array(actions, "action")
        obs = self._as_device_array(out, self._observation_name)
        output_names = "reward", "done_flags", FINAL_PREFIX + self._observation_name
        outputs = [self._as_device_array(out, name) for name in output_names]
        kernels = self._configure_kernels()
        kernels.step(self._states, self._assets, action_array, *outputs, *self._step_options)
        kernels.render(self._states, self._assets, obs)

    def close(self) -> None:
        pass

    def _get_field_bytes(self, name: str) -> torch.Tensor:
        dtype, offset = self._states.dtype.fields[name]
        return self.state_bytes[:, offset : offset + dtype.itemsize]

    def _as_device_array(self, tensors: Arrays, name: str) -> Any:
        """Validate `tensors[name]`, as kernels have no bounds checks, and return a Numba view."""
        tensor = tensors[name]
        shape, dtype, torch_dtype = self._layouts[name]
        matches_layout = tensor.dtype is torch_dtype and tensor.shape == shape
        if not (matches_layout and tensor.is_cuda and tensor.is_contiguous()):
            raise ValueError(f"{name} must be a contiguous CUDA tensor of {dtype}, shape {shape}")
        return _wrap_device_pointer(tensor.data_ptr(), shape, dtype)

    def _configure_kernels(self) -> Kernels:
        """Return the kernels with their launch configuration for torch's current stream."""
        handle = torch.cuda.current_stream().cuda_stream
        if handle not in self._kernels_by_stream:
            stream = cuda.external_stream(handle) if handle else 0
            env_count, warp_count = self._env_count, -(-self._env_count // self.envs_per_warp)
            thread_counts = Kernels(env_count, warp_count * WARP_SIZE, env_count * self._lane_count)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*Grid size")  # env_count may be small
                self._kernels_by_stream[handle] = Kernels._make(
                    kernel[(thread_count + BLOCK_SIZE - 1) // BLOCK_SIZE, BLOCK_SIZE, stream]
                    for kernel, thread_count in zip(self._kernels, thread_counts, strict=True)
                )
        return self._kernels_by_stream[handle]


def allocate_cuda_tensors(schema: Schema, row_count: int) -> Arrays:
    """Return an uninitialized [row_count, ...] CUDA tensor for each field of `schema`."""
    return allocate_empty_tensors(schema, row_count, "cuda")


def convert_actions(values: Any) -> torch.Tensor | None:
    """Return `values` as a contiguous int64 CUDA tensor, or None if they are floating-point."""
    actions = torch.as_tensor(values, device="cuda")
    return None if actions.is_floating_point() else actions.long().contiguous()


def define_kernels(reset: Callable, step: Callable, render: Callable, lane_count: int) -> Kernels:
    """Return the uncompiled kernels for a simulator's functions."""

    def reset_all(envs: Any, assets: Any) -> None:
        i = cuda.grid(1)
        if i < len(envs):
            reset(envs[i], assets)

    def step_all(
        envs: Any,
        assets: Any,
        actions: Any,
        rewards: Any,
        done_flags: Any,
        final_obs: Any,
        final_mask: int,
        envs_per_warp: int,
    ) -> None:
        warp, lane = cuda.grid(1) // WARP_SIZE, cuda.grid(1) % WARP_SIZE
        i = warp * envs_per_warp + lane
        if lane < envs_per_warp and i < len(envs):
            rewards[i], done_flags[i] = step_with_autoreset(
                reset, step, render, envs[i], assets, actions[i], final_obs[i], final_mask
            )

    def render_all(envs: Any, assets: Any, obs: Any) -> None:
        thread_index = cuda.grid(1)
        i, lane = thread_index // lane_count, thread_index % lane_count
        if i < len(envs):
            render(envs[i], assets, obs[i], lane, lane_count)

    return Kernels(reset_all, step_all, render_all)


def get_signatures(states_type: Any, assets_type: Any, obs_type: Any) -> Kernels:
    """Return the signature of each kernel, given the result of `get_argument_types`."""
    output_types = types.float32[::1], types.uint8[::1], obs_type
    return Kernels(
        reset=(states_type, assets_type),
        step=(states_type, assets_type, types.int64[::1], *output_types, types.int64, types.int64),
        render=(states_type, assets_type, obs_type),
    )


@cache
def _compile_kernels(
    reset: Callable, step: Callable, render: Callable, lane_count: int, *argument_types: Any
) -> Kernels:
    jit = partial(cuda.jit, lto=False)  # there is nothing to link, so LTO would only compile twice
    target = f"{version('numba-cuda')} {torch.cuda.get_device_capability()}"
    kernels = define_kernels(reset, step, render, lane_count)
    pairs = zip(kernels, get_signatures(*argument_types), strict=True)
    return Kernels._make(compile_cached(jit, *pair, target) for pair in pairs)


def _select_envs_per_warp(simulator: Simulator, env_count: int) -> int:
    """Return `WARP_SIZE`, or for a divergent simulator the minimum that runs all warps at once."""
    if not simulator.is_divergent:
        return WARP_SIZE
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return min(WARP_SIZE, -(-env_count // (gpu.multi_processor_count * _WARPS_PER_MULTIPROCESSOR)))


def _require_cuda() -> None:
    if not torch.cuda.is_available():
        raise OptionError("CUDA envs need a GPU, and torch finds none")
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise OptionError("CUDA envs need numba-cuda: pip install '.[cuda]'")


def _copy_to_device(array: np.ndarray) -> tuple[torch.Tensor, Any]:
    """Return a flat uint8 CUDA copy of `array`, and a Numba view that does not keep it alive."""
    buffer = torch.tensor(array.reshape(-1).view(np.uint8), device="cuda")
    return buffer, _wrap_device_pointer(buffer.data_ptr(), array.shape, array.dtype)


@lru_cache(maxsize=4096)
def _wrap_device_pointer(address: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype}
    return cuda.from_cuda_array_interface(interface)
