"""Storage for the fields that a replay buffer only writes and gathers by row, such as observations.

Row indices and masks are always NumPy arrays, because the replay buffer computes them on the host.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from asyncrl.learner.replay import frame_stacks
from asyncrl.spec import Arrays, Schema, allocate_arrays, get_row_bytes
from asyncrl.utils.arrays import to_numpy
from asyncrl.utils.tensors import allocate_tensors

log = logging.getLogger("asyncrl")

# The GPU memory that must stay free for graphs, workers and the activations of other policies.
_MIN_RESERVED_BYTES, _RESERVED_FRACTION = 2_000_000_000, 0.25


class ArrayStorage:
    """Stores NumPy arrays in host memory."""

    def __init__(self, schema: Schema, capacity: int) -> None:
        self._arrays = allocate_arrays(schema, capacity)

    def convert(self, values: np.ndarray | Tensor) -> Any:
        """Return `values` as this storage's type of array."""
        return to_numpy(values)

    def select(self, values: np.ndarray | Tensor, mask: np.ndarray) -> Any:
        """Convert the [*mask.shape, ...] `values` where the boolean `mask` is set, to [N, ...]."""
        return self.convert(values)[mask]

    def write(self, name: str, rows: np.ndarray, values: Any) -> None:
        """Store the converted [*rows.shape, ...] `values` in `rows`, which must be distinct."""
        self._arrays[name][rows] = values

    def read(self, names: Iterable[str], rows: np.ndarray) -> Arrays:
        """Return copies of the fields `names`, each as [*rows.shape, ...]."""
        return {name: self._arrays[name].take(rows, 0) for name in names}

    def read_stacks(self, name: str, rows: np.ndarray) -> Any:
        """Return the frames at [N, depth] `rows` as contiguous [N, pixels, depth * colors]."""
        return frame_stacks.stack_frames(self._arrays[name], rows)

    def is_shifted(self, stacks: Any, next_stacks: Any, color_count: int) -> np.ndarray:
        """Return [N] booleans: whether `next_stacks[i]` is `stacks[i]` shifted by one frame."""
        return frame_stacks.is_shifted(stacks, next_stacks, color_count)


class TensorStorage:
    """Has the methods of `ArrayStorage`, for tensors on `device`.

    Only `is_shifted` synchronizes with the device.
    """

    def __init__(self, schema: Schema, capacity: int, device: str) -> None:
        self._tensors, self._device = allocate_tensors(schema, capacity, device), device

    def convert(self, values: np.ndarray | Tensor) -> Any:
        return to_tensor(values, self._device)

    def select(self, values: np.ndarray | Tensor, mask: np.ndarray) -> Any:
        indices = tuple(map(self.convert, mask.nonzero()))  # indexing by a mask would synchronize
        return self.convert(values)[indices]

    def write(self, name: str, rows: np.ndarray, values: Any) -> None:
        tensor, indices = self._tensors[name], self.convert(rows.ravel())
        tensor.index_copy_(0, indices, values.flatten(0, rows.ndim - 1).to(tensor.dtype))

    def read(self, names: Iterable[str], rows: np.ndarray) -> Arrays:
        indices, shape = self.convert(rows.ravel()), rows.shape
        return {k: self._tensors[k].index_select(0, indices).unflatten(0, shape) for k in names}

    def read_stacks(self, name: str, rows: np.ndarray) -> Any:
        return self.read([name], rows)[name].transpose(1, 2).contiguous().flatten(2)

    def is_shifted(self, stacks: Any, next_stacks: Any, color_count: int) -> np.ndarray:
        is_equal = stacks[..., color_count:] == next_stacks[..., :-color_count]
        return to_numpy(is_equal.flatten(1).all(1))


type Storage = ArrayStorage | TensorStorage


def allocate_storage(schema: Schema, capacity: int, device: str, activation_bytes: int) -> Storage:
    """Allocate `capacity` rows on the GPU if `device` is "cuda" and they fit, else on the host.

    Each call leaves the reserved memory free, so it applies to all buffers on a GPU together.

    Args:
        activation_bytes: An estimate of the GPU memory for one update, which is also left free.
    """
    if device != "cuda":
        return ArrayStorage(schema, capacity)
    required_bytes = capacity * get_row_bytes(schema)
    if required_bytes <= _get_available_gpu_bytes(activation_bytes):
        with suppress(torch.OutOfMemoryError):  # another process may have allocated meanwhile
            return TensorStorage(schema, capacity, device)
    log.warning(
        "The replay buffer is in host memory, because its %s could not be allocated on the GPU "
        "(%s is available for it); lower --replay-size to store it on the GPU",
        decimal(required_bytes), decimal(_get_available_gpu_bytes(activation_bytes)),
    )  # fmt: skip
    return ArrayStorage(schema, capacity)


def to_tensor(values: np.ndarray | Tensor, device: str) -> Tensor:
    """Queue any transfer to `device`. CUDA has read an unpinned array by the time this returns."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.to(device, non_blocking=True)


def _get_available_gpu_bytes(activation_bytes: int) -> int:
    torch.cuda.empty_cache()  # the driver counts cached blocks, such as an earlier run's, as used
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    reserved_bytes = max(_MIN_RESERVED_BYTES, int(_RESERVED_FRACTION * total_bytes))
    return max(0, free_bytes - reserved_bytes - activation_bytes)
