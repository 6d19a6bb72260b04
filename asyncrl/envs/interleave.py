"""Converts planar images to HWC, several times as fast as NumPy's strided copy."""

from collections.abc import Callable
from functools import cache
from typing import Any

from asyncrl.utils.numba_cache import njit_cached


@cache
def get_interleave_kernel(channel_count: int) -> Callable[[Any, Any], None]:
    """Return a kernel that copies [N, channels, pixels] to [N, pixels * channels].

    Both arrays are contiguous. The compiler can use SIMD shuffles only if `channel_count` is a
    compile-time constant.
    """

    @njit_cached()
    def interleave_planes(planes: Any, out: Any) -> None:
        for image in range(len(planes)):
            for pixel in range(planes.shape[2]):
                for channel in range(channel_count):
                    out[image, pixel * channel_count + channel] = planes[image, channel, pixel]

    return interleave_planes
