"""The state record of one env, and the indexing of its grid."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.minigrid.catalog import TASKS, VIEW_SIZE, Task

# The grid is a flat array that is padded with walls. A position is therefore one index, a move is
# an addition, and the view needs no bounds checks.
PADDING = VIEW_SIZE - 1
STRIDE = max(max(task.width, task.height) for task in TASKS.values()) + 2 * PADDING
NO_POSITION = 0  # sentinel: an index in the padding

EAST, SOUTH, WEST, NORTH = range(4)
NEIGHBOR_OFFSETS = (1, STRIDE, -1, -STRIDE)  # indexed by direction

MAX_ROOM_COUNT = max(task.room_count for task in TASKS.values())

# Scalars share one type, because Numba compiles a function once per combination of argument types.
STATE = np.dtype(
    [
        ("rng", np.uint64),
        *((name, np.int64) for name in Task._fields),
        ("step_count", np.int64),
        ("agent_position", np.int64),
        ("direction", np.int64),
        ("carrying", np.int64),  # a cell value; EMPTY for no object
        ("target_position", np.int64),  # Memory: the success cell; otherwise the last door to open
        ("failure_position", np.int64),  # Memory: the cell next to the wrong object
        ("red_door_position", np.int64),  # RedBlueDoors
        ("rooms", np.int64, (MAX_ROOM_COUNT, 4)),  # MultiRoom scratch: the fields of `Room`
        ("door_positions", np.int64, (MAX_ROOM_COUNT,)),  # MultiRoom scratch: each room's entrance
        ("grid", np.int8, (STRIDE * STRIDE,)),
    ],
    align=True,
)


@register_jitable
def to_position(x: int, y: int) -> int:
    """Return the grid index of column `x` and row `y`. (0, 0) is the top left outer wall cell."""
    return (y + PADDING) * STRIDE + x + PADDING
