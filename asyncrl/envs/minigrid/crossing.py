"""The barriers of the Crossing layouts. A set of columns or rows is a bitmask."""

from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid.cells import EMPTY, LAVA, WALL
from asyncrl.envs.minigrid.grid_ops import Room, add_opening, fill_column, fill_row
from asyncrl.envs.minigrid.state import EAST, SOUTH


@register_jitable
def add_barriers(env: Record) -> None:
    """Add distinct barriers on even columns and rows of a square grid, with one gap in each."""
    obstacle = LAVA if env.has_lava else WALL
    max_index = env.width - 2
    column_mask = row_mask = vertical_count = horizontal_count = 0
    while vertical_count + horizontal_count < env.barrier_count:
        index = 2 + 2 * random_int(env, max_index // 2)
        if random_int(env, 2):
            if not column_mask >> index & 1:
                fill_column(env, index, 1, max_index, obstacle)
                column_mask |= 1 << index
                vertical_count += 1
        elif not row_mask >> index & 1:
            fill_row(env, index, 1, max_index, obstacle)
            row_mask |= 1 << index
            horizontal_count += 1
    outer_wall_bit = 1 << (max_index + 1)
    _open_gaps(env, column_mask | outer_wall_bit, row_mask | outer_wall_bit, vertical_count)


@register_jitable
def _open_gaps(env: Record, column_mask: int, row_mask: int, vertical_count: int) -> None:
    """Open a path from the top left to the bottom right, crossing the barriers in random order."""
    left = top = 0
    for remaining_count in range(env.barrier_count, 0, -1):
        room = Room(left, top, _find_next_bit(column_mask, left), _find_next_bit(row_mask, top))
        if random_int(env, remaining_count) < vertical_count:
            add_opening(env, room, EAST, EMPTY)
            left = room.right
            vertical_count -= 1
        else:
            add_opening(env, room, SOUTH, EMPTY)
            top = room.bottom


@register_jitable
def _find_next_bit(mask: int, previous_index: int) -> int:
    """Return the index of the lowest set bit of `mask` above `previous_index`."""
    index = previous_index + 1
    while not mask >> index & 1:
        index += 1
    return index
