"""The agent's egocentric view, with occlusion. A row's masks have one bit per column."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid.catalog import VIEW_SIZE
from asyncrl.envs.minigrid.cells import MIN_OPAQUE, UNSEEN
from asyncrl.envs.minigrid.state import NEIGHBOR_OFFSETS

# The image is indexed [column, row]. The agent is in the middle of the last row and faces row 0.
AGENT_COLUMN, AGENT_ROW = VIEW_SIZE // 2, VIEW_SIZE - 1
FULL_ROW_MASK = (1 << VIEW_SIZE) - 1


@register_jitable
def render_observation(
    env: Record, table: np.ndarray, image: np.ndarray, lane: int, lane_count: int
) -> None:
    """Write the [VIEW_SIZE, VIEW_SIZE, 3] `image`, which is too small to split across lanes.

    `table` is the result of `build_encoding_table`.
    """
    row_stride = NEIGHBOR_OFFSETS[env.direction]
    column_stride = NEIGHBOR_OFFSETS[(env.direction + 1) % 4]
    row_start = env.agent_position - AGENT_COLUMN * column_stride
    seed_mask = 1 << AGENT_COLUMN
    for row in range(AGENT_ROW, -1, -1):
        transparent_mask = _get_transparent_mask(env, row_start, column_stride)
        propagated_mask = _propagate_visibility(seed_mask, transparent_mask)
        visible_mask = seed_mask | propagated_mask
        for column in range(VIEW_SIZE):
            cell = env.grid[row_start + column * column_stride]
            _write_cell(table, image, column, row, cell if visible_mask >> column & 1 else UNSEEN)
        seed_mask = propagated_mask
        row_start += row_stride
    _write_cell(table, image, AGENT_COLUMN, AGENT_ROW, env.carrying)


@register_jitable
def _get_transparent_mask(env: Record, row_start: int, column_stride: int) -> int:
    if env.see_through_walls:
        return FULL_ROW_MASK
    mask = 0
    for column in range(VIEW_SIZE):
        mask |= (env.grid[row_start + column * column_stride] < MIN_OPAQUE) << column
    return mask


@register_jitable
def _propagate_visibility(mask: int, transparent_mask: int) -> int:
    """Extend `mask` through adjacent transparent cells, and one cell beyond them.

    The resulting columns are visible in this row and in the next.
    """
    for _ in range(VIEW_SIZE):
        mask &= transparent_mask
        mask |= mask << 1 | mask >> 1
    return mask


@register_jitable
def _write_cell(table: np.ndarray, image: np.ndarray, column: int, row: int, cell: int) -> None:
    for channel in range(3):
        image[column, row, channel] = table[cell, channel]
