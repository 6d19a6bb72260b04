"""Cell types and the coordinate systems of the maze.

A cell is identified by its flat index, `row * STRIDE + column`, and a wall face by
`cell * 4 + direction`, as seen from `cell`. Positions are fixed-point integers, so that movement
is identical on every device: x increases eastward with the column, and y southward with the row.
"""

from numba.extending import register_jitable

# The largest `grid_size` plus 1, so that a lookup beyond the outer wall reads a padding cell.
STRIDE = 18
CELL_COUNT = STRIDE * STRIDE
FACE_COUNT = 4 * CELL_COUNT
NO_CELL = 0  # sentinel: a corner of the outer wall

WALL, CORRIDOR, ROOM, OPEN_DOOR, CLOSED_DOOR = range(5)

EAST, SOUTH, WEST, NORTH = range(4)
NEIGHBOR_OFFSETS = (1, STRIDE, -1, -STRIDE)  # indexed by direction

CELL_SIZE = 1 << 16  # position units per cell
HALF_CELL = CELL_SIZE // 2
HEADING_COUNT = 7200  # heading units per revolution


@register_jitable
def get_cell_index(x: int, y: int) -> int:
    return y // CELL_SIZE * STRIDE + x // CELL_SIZE


@register_jitable
def get_cell_center(cell: int) -> tuple[int, int]:
    return cell % STRIDE * CELL_SIZE + HALF_CELL, cell // STRIDE * CELL_SIZE + HALF_CELL
