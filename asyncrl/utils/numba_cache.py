"""Uses Numba's disk cache if it has a writable directory. `cache=True` raises if it has none."""

from collections.abc import Callable
from typing import Any

import numba


def njit_cached(**options: Any) -> Callable[[Callable], Any]:
    """Return `numba.njit(**options)`, with the disk cache if it is writable."""
    return lambda function: numba.njit(function, cache=has_cache_directory(function), **options)


def has_cache_directory(function: Callable) -> bool:
    try:
        numba.njit(function, cache=True)  # locates a writable directory without compiling
    except RuntimeError:
        return False
    return True
