"""Conversions between NumPy arrays and torch tensors, which import torch only if they need it.

A `device` is a torch device, or None for NumPy arrays.
"""

from typing import Any

import numpy as np

_IMMUTABLE_TYPES = int, float, str, np.generic
_COMMON_IMMUTABLE_TYPES = {int, float, str, np.int64}


def to_numpy(values: Any) -> np.ndarray:
    """Convert a sequence, an array, or a tensor on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def to_array(values: Any, device: Any) -> Any:
    """Convert a sequence, an array or a tensor to an array or a tensor on `device`."""
    if device is None:
        return to_numpy(values)
    return get_namespace(device).as_tensor(values, device=device).detach()


def get_device(values: Any) -> Any:
    return values.device if hasattr(values, "detach") else None


def get_namespace(device: Any) -> Any:
    """Return the module with the array functions for `device`: NumPy or torch."""
    if device is None:
        return np
    import torch

    return torch


def cast_values(values: Any, dtype: str) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(getattr(get_namespace(values.device), dtype))


def copy_nested(value: Any) -> Any:
    """Copy what an env returned, which its next call may overwrite. Tensors become arrays."""
    if isinstance(value, dict):  # the common children need no recursive call
        value = dict(value)
        for key, child in value.items():
            if type(child) is np.ndarray:
                value[key] = child.copy()
            elif type(child) not in _COMMON_IMMUTABLE_TYPES:
                value[key] = copy_nested(child)
        return value
    if isinstance(value, _IMMUTABLE_TYPES):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple):
        return tuple(map(copy_nested, value))
    if isinstance(value, list):
        is_flat = value and isinstance(value[0], _IMMUTABLE_TYPES)
        return value.copy() if is_flat else list(map(copy_nested, value))
    is_buffer = hasattr(value, "__array__") or hasattr(value, "__buffer__")
    return to_numpy(value).copy() if is_buffer else value
