"""Arrays and tensors that several processes, or the host and a GPU, share.

Rollout workers use only `SharedArrays`, so torch is imported where it is needed.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from multiprocessing.reduction import DupFd
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl.spec import Arrays, Schema

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 256
_MFD_CLOEXEC = 1
_CUDA_HOST_REGISTER_MAPPED = 2


class SharedArrays:
    """Zeroed [row_count, ...] arrays that can be passed to a worker as an argument.

    The memory is an anonymous file, so a container's /dev/shm limit does not apply, and it is freed
    when the last process that maps it ends in any way.
    """

    def __init__(self, schema: Schema, row_count: int) -> None:
        self._schema, self._row_count = schema, row_count
        self._descriptor = _create_anonymous_file()
        weakref.finalize(self, os.close, self._descriptor)
        size = sum(row_count * field.nbytes + _ALIGNMENT for field in schema.values())
        os.ftruncate(self._descriptor, size)

    @cached_property
    def bytes(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)

    def reserve_bytes(self, size: int) -> np.ndarray:
        """Return the first `size` bytes of the memory, which grows if it is smaller."""
        if os.fstat(self._descriptor).st_size <= size:
            os.ftruncate(self._descriptor, size + _ALIGNMENT)  # an empty file cannot be mapped
        if len(self.bytes) < size:  # it has grown since this process mapped it
            del self.bytes
        return self.bytes[:size]

    @cached_property
    def arrays(self) -> Arrays:
        arrays, remaining = {}, self.bytes
        for name, field in self._schema.items():
            remaining = remaining[-remaining.ctypes.data % _ALIGNMENT :]
            arrays[name] = np.ndarray((self._row_count, *field.shape), field.dtype, remaining.data)
            remaining = remaining[self._row_count * field.nbytes :]
        return arrays

    @contextmanager
    def map_to_device(self, device: torch.device) -> Iterator[Arrays]:
        """Yield the arrays as tensors that kernels on `device` read and write in place.

        For a GPU the memory is pinned, so an observation is transferred once, by the CUDA graph
        that uses it.
        """
        import torch

        from asyncrl.utils.tensors import as_tensors, synchronize_device

        if device.type == "cpu":
            yield as_tensors(self.arrays)
            return
        address, runtime = self.bytes.ctypes.data, torch.cuda.cudart()
        status = runtime.cudaHostRegister(address, self.bytes.nbytes, _CUDA_HOST_REGISTER_MAPPED)
        torch.cuda.check_error(status)
        try:
            yield as_tensors({
                name: SimpleNamespace(__cuda_array_interface__=array.__array_interface__)
                for name, array in self.arrays.items()
            })  # fmt: skip
        finally:
            synchronize_device(device)
            runtime.cudaHostUnregister(address)

    def __getstate__(self) -> tuple[Schema, int, Any]:
        return self._schema, self._row_count, DupFd(self._descriptor)

    def __setstate__(self, state: tuple[Schema, int, Any]) -> None:
        self._schema, self._row_count, descriptor = state
        self._descriptor = descriptor.detach()


class SharedTensors:
    """Zeroed [row_count, ...] tensors on `device` that can be passed to a worker as an argument."""

    def __init__(self, schema: Schema, row_count: int, device: torch.device) -> None:
        import torch.multiprocessing  # noqa: F401 (registers the pickling of CUDA tensors)

        from asyncrl.utils.tensors import allocate_tensors

        self._memory: SharedArrays | Arrays
        if device.type == "cpu":
            self._memory = SharedArrays(schema, row_count)
        else:
            self._memory = allocate_tensors(schema, row_count, device)

    @property
    def tensors(self) -> Arrays:
        from asyncrl.utils.tensors import as_tensors

        memory = self._memory
        return as_tensors(memory.arrays) if isinstance(memory, SharedArrays) else memory


def _create_anonymous_file() -> int:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None, use_errno=True)  # portable builds of Python lack os.memfd_create
        if (descriptor := libc.memfd_create(b"asyncrl", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
