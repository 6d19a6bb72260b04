"""Frame stacks, as [N, pixels, depth * colors] uint8 with the newest frame's channels last."""

from typing import Any

import numpy as np

from asyncrl.spec import EnvSpec
from asyncrl.utils.numba_cache import njit_cached

_RGB_CHANNELS = 3


def find_stacked_field(spec: EnvSpec) -> tuple[str, int] | None:
    """Return the name and depth of the first observation that has the shape of a frame stack."""
    if spec.atari:
        return "obs", spec.observations["obs"].shape[2]
    for name, leaf in spec.observations.items():
        shape = leaf.env_shape
        has_frame_axis = len(shape) == 4 or (len(shape) == 3 and shape[0] != _RGB_CHANNELS)
        if leaf.dtype == "uint8" and has_frame_axis:
            return name, shape[0]
    return None


@njit_cached()
def is_shifted(stacks: Any, next_stacks: Any, color_count: int) -> Any:
    """Return [N] booleans: whether `next_stacks[i]` is `stacks[i]` shifted by one frame."""
    result = np.empty(len(stacks), np.bool_)
    channel_count = stacks.shape[2]
    for i in range(len(stacks)):
        expected, actual, differences = stacks[i].ravel()[color_count:], next_stacks[i].ravel(), 0
        for channel in range(channel_count - color_count):
            for offset in range(channel, len(expected), channel_count):
                differences |= expected[offset] ^ actual[offset]
        result[i] = differences == 0
    return result


@njit_cached()
def stack_frames(frames: Any, rows: Any) -> Any:
    """Stack the [capacity, pixels, colors] `frames` at [N, depth] `rows`, oldest first."""
    (stack_count, depth), (_, pixel_count, color_count) = rows.shape, frames.shape
    stacks = np.empty((stack_count, pixel_count, depth * color_count), np.uint8)
    for i in range(stack_count):
        if depth == 4 and color_count == 1:  # the common case, with one 32-bit word per pixel
            words = stacks[i].reshape(-1).view(np.uint32)
            a, b = frames[rows[i, 0]].ravel(), frames[rows[i, 1]].ravel()
            c, d = frames[rows[i, 2]].ravel(), frames[rows[i, 3]].ravel()
            for pixel in range(pixel_count):
                words[pixel] = a[pixel] | b[pixel] << 8 | c[pixel] << 16 | np.uint32(d[pixel]) << 24
        else:
            for j in range(depth):
                stacks[i, :, j * color_count : (j + 1) * color_count] = frames[rows[i, j]]
    return stacks
