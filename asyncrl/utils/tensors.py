"""Allocates and moves the tensors of a schema."""

from collections.abc import Callable

import torch
from torch import Tensor

from asyncrl.spec import Arrays, Schema


def allocate_tensors(schema: Schema, row_count: int, device: torch.device | str) -> Arrays:
    """Return a zeroed [row_count, ...] tensor for each field."""
    return _allocate(torch.zeros, schema, row_count, device)


def allocate_empty_tensors(schema: Schema, row_count: int, device: torch.device | str) -> Arrays:
    """Return uninitialized tensors. On the host they use no memory until they are written."""
    return _allocate(torch.empty, schema, row_count, device)


def as_tensors(arrays: Arrays) -> Arrays:
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


def copy_to_host(tensor: Tensor) -> Tensor:
    """Return a CPU copy, with bf16 converted to fp32, which NumPy and every machine support."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True)


def synchronize_device(device: torch.device) -> None:
    """Block until this process's queued writes to `device` are visible to other processes."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def _allocate(
    allocator: Callable[..., Tensor], schema: Schema, row_count: int, device: torch.device | str
) -> Arrays:
    return {
        name: allocator(row_count, *shape, dtype=getattr(torch, dtype), device=device)
        for name, (shape, dtype) in schema.items()
    }
