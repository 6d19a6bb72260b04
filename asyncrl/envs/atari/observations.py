"""Renders observations: RAM, the raw screen, or `AtariVectorEnv`'s frame stack.

A stacked frame is the maximum of a step's last two frames, area-resized with the same rounding as
`AtariVectorEnv`. Each lane owns whole output rows and keeps a copy of their source scanlines. Only
output pixels whose sources differ from that copy are recomputed.

Each `render_*` function writes the part of `out` that belongs to lane `lane` of `lane_count`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncrl.envs.atari.bitmasks import Mask, or_masks
from asyncrl.envs.atari.palette import compute_area_weights
from asyncrl.envs.atari.pixel_ops import get_pixel, max_pool_lines
from asyncrl.envs.atari.settings import STACK, Settings
from asyncrl.envs.atari.state import HEIGHT, RAM_SIZE, WIDTH
from asyncrl.envs.kernels.intrinsics import count_trailing_zeros
from asyncrl.envs.kernels.jit import jit_inline
from asyncrl.envs.kernels.simulator import Record

_FULL_LINE_MASK = -1, -1, (1 << WIDTH - 128) - 1

# The resize filter of one axis. A tap is the weight of one input index in one output index.
FILTER_FIELDS = [
    ("tap_offsets", "u2", HEIGHT + 1),  # output i uses taps tap_offsets[i]:tap_offsets[i + 1]
    ("input_indices", "u1", 2 * HEIGHT),  # of each tap
    ("weights", "f4", 2 * HEIGHT),
    ("output_ranges", "u1", (HEIGHT, 2)),  # [start, stop) of the outputs that use each input
]


def fill_filter(axis_filter: Record, output_size: int, input_size: int) -> None:
    weights = compute_area_weights(output_size, input_size)
    outputs, inputs = np.nonzero(weights)
    axis_filter.tap_offsets[: output_size + 1] = np.searchsorted(outputs, range(output_size + 1))
    axis_filter.input_indices[: len(inputs)] = inputs
    axis_filter.weights[: len(inputs)] = weights[outputs, inputs]
    starts = (weights > 0).argmax(0)
    axis_filter.output_ranges[:input_size] = np.c_[starts, starts + (weights > 0).sum(0)]


def select_renderer(settings: Settings) -> Callable:
    if settings.obs_type != STACK:
        return {"ram": render_ram, "grayscale": render_gray, "rgb": render_rgb}[settings.obs_type]
    if not settings.grayscale:
        return render_stack_rgb
    return render_stack_hwc if settings.channels_last else render_stack_chw


def get_stack_fields(settings: Settings) -> list[tuple]:
    """Return the fields that a frame stack adds to the env's state record."""
    channel_count = 1 if settings.grayscale else 3
    resized_shape = channel_count, settings.img_height, settings.img_width
    tap_count = int(np.count_nonzero(compute_area_weights(settings.img_height, HEIGHT)))
    return [
        ("pooled", "u1", (channel_count, tap_count, WIDTH)),  # one scanline per vertical tap
        ("resized", "u1", resized_shape),  # invariant: the resized form of `pooled`
        ("stack", "u1", (settings.stack_num, *resized_shape)),  # ring buffer indexed by step_count
    ]


@jit_inline
def render_ram(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write RAM to the [RAM_SIZE] array `out`."""
    for address in range(lane, RAM_SIZE, lane_count):
        out[address] = env.console.ram[address]


@jit_inline
def render_gray(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write the grayscale screen to the [HEIGHT, WIDTH] array `out`."""
    for y in range(HEIGHT):
        for x in range(lane, WIDTH, lane_count):
            color = get_pixel(env.console.frame_buffers[env.console.front_index, y], x)
            out[y, x] = assets[0].gray_palette[color]


@jit_inline
def render_rgb(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write the RGB screen to the [HEIGHT, WIDTH, 3] array `out`."""
    for y in range(HEIGHT):
        for x in range(lane, WIDTH, lane_count):
            color = get_pixel(env.console.frame_buffers[env.console.front_index, y], x)
            for channel in range(3):
                out[y, x, channel] = assets[0].rgb_palette[channel, color]


@jit_inline
def render_stack_chw(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write the grayscale stack to the [stack_num, img_height, img_width] array `out`."""
    depth, _, _, width = env.stack.shape
    oldest_slot = _get_oldest_slot(env)
    for y in _push_frame(env, assets[0], lane, lane_count):
        for frame in range(depth):
            row = env.stack[(oldest_slot + frame) % depth, 0, y]
            for x in range(width):
                out[frame, y, x] = row[x]


@jit_inline
def render_stack_hwc(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write the grayscale stack to the [img_height, img_width, stack_num] array `out`."""
    depth, _, _, width = env.stack.shape
    oldest_slot = _get_oldest_slot(env)
    for y in _push_frame(env, assets[0], lane, lane_count):
        # Indexing past the row's first pixel makes the stride a constant, so a CPU can use SIMD.
        row = out[y, 0]
        for x in range(width):
            for frame in range(depth):
                row[x * depth + frame] = env.stack[(oldest_slot + frame) % depth, 0, y, x]


@jit_inline
def render_stack_rgb(env: Record, assets: Any, out: np.ndarray, lane: int, lane_count: int) -> None:
    """Write the RGB stack to the [stack_num, img_height, img_width, 3] array `out`."""
    depth, channel_count, _, width = env.stack.shape
    oldest = _get_oldest_slot(env)
    for y in _push_frame(env, assets[0], lane, lane_count):
        for frame in range(depth):
            for x in range(width):
                for channel in range(channel_count):
                    out[frame, y, x, channel] = env.stack[(oldest + frame) % depth, channel, y, x]


@jit_inline
def _get_oldest_slot(env: Record) -> int:
    return (env.step_count + 1) % len(env.stack)


@jit_inline
def _push_frame(env: Record, assets: Record, lane: int, lane_count: int) -> range:
    """Write the newest frame to the rows of `env.stack` that `lane` owns, and return those rows."""
    depth, channel_count, height, width = env.stack.shape
    start_row, stop_row = lane * height // lane_count, (lane + 1) * height // lane_count
    rows = range(np.uint64(start_row), np.uint64(stop_row))
    newest_slot = env.step_count % depth
    for channel in range(channel_count):
        for y in rows:
            row = env.resized[channel, y]
            _resize_row(row, env.pooled[channel], assets, y, _pool_frames(env, assets, channel, y))
            for slot in range(depth if env.step_count == 0 else 0):
                for x in range(width):
                    env.stack[slot, channel, y, x] = 0
            for x in range(width):
                env.stack[newest_slot, channel, y, x] = row[x]
    return rows


@jit_inline
def _pool_frames(env: Record, assets: Record, channel: int, y: int) -> Mask:
    """Max-pool the source scanlines of output row `y`, and return the mask of changed columns.

    If the episode ended during the step, the previous observation replaces the dropped frames.
    """
    min_age = env.dropped_frame_count
    max_age = assets.options.rendered_frame_count - 1 if env.step_count else 0
    changed = 0, 0, 0
    if min_age > max_age:
        return changed
    buffers, front_index = env.console.frame_buffers, env.console.front_index
    a, b = buffers[(front_index ^ min_age) & 1], buffers[(front_index ^ max_age) & 1]
    for tap in _get_taps(assets.y_filter, y):
        line = assets.y_filter.input_indices[tap]
        lines = env.pooled[channel, tap], a[line], b[line]
        if len(env.pooled) == 1:
            changed = or_masks(changed, max_pool_lines(*lines, min_age > 0))
        else:
            changed = _pool_channel(*lines, min_age > 0, assets.rgb_palette[channel])
    return changed


@jit_inline
def _pool_channel(
    pooled: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool, palette: np.ndarray
) -> Mask:
    """`max_pool_lines` for one RGB channel, where `a` and `b` contain indices into `palette`."""
    for x in range(WIDTH):
        value_a, value_b = palette[get_pixel(a, x)], palette[get_pixel(b, x)]
        pooled[x] = max(value_a, value_b, pooled[x] if accumulate else palette[0])
    return _FULL_LINE_MASK


@jit_inline
def _get_taps(axis_filter: Record, index: int) -> range:
    return range(axis_filter.tap_offsets[index], axis_filter.tap_offsets[index + 1])


@jit_inline
def _resize_row(row: np.ndarray, pooled: np.ndarray, assets: Record, y: int, changed: Mask) -> None:
    """Recompute the pixels of output row `y` that depend on the `changed` columns of `pooled`."""
    next_x = 0
    for word, start in (changed[0], 0), (changed[1], 64), (changed[2], 128):
        while word:
            column = start + count_trailing_zeros(word) & 0xFF
            word &= word - 1
            stop_x = assets.x_filter.output_ranges[column, 1] & 0xFF
            for x in range(max(next_x, assets.x_filter.output_ranges[column, 0] & 0xFF), stop_x):
                row[x] = _resize_pixel(pooled, assets.y_filter, assets.x_filter, y, x)
            next_x = stop_x


@jit_inline
def _resize_pixel(pooled: np.ndarray, y_filter: Record, x_filter: Record, y: int, x: int) -> int:
    total = np.float32(0)
    for y_tap in _get_taps(y_filter, y):
        row_total = np.float32(0)
        for x_tap in _get_taps(x_filter, x):
            weight, value = x_filter.weights[x_tap], pooled[y_tap, x_filter.input_indices[x_tap]]
            row_total += _multiply_unfused(weight, np.float32(value))
        total += _multiply_unfused(y_filter.weights[y_tap], row_total)
    return round(total)


@jit_inline
def _multiply_unfused(a: np.float32, b: np.float32) -> np.float32:
    """Return `a * b`. The comparison prevents a GPU's FMA, which rounds some ties differently."""
    product = a * b
    return product if product > 0 else np.float32(0)
