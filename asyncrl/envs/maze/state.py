"""The state record of one env, including the settings of its level."""

from typing import NamedTuple

import numpy as np

from asyncrl.envs.maze.camera import WIDTH
from asyncrl.envs.maze.grid import CELL_COUNT, FACE_COUNT


class Level(NamedTuple):
    """The settings of a level. Each is an int64 field of `STATE`."""

    grid_size: int = 11  # side length in cells, including the outer wall
    max_room_count: int = 4
    has_nonsquare_rooms: bool = True  # half of the sampled rooms are 3x5 or 5x3 instead of 3x3
    has_doors: bool = False
    has_apples: bool = False  # instead of a goal
    max_steps: int = 1350


LEVELS = {
    "obstructed_goals_small": Level(has_doors=True),
    "obstructed_goals_large": Level(
        grid_size=17, max_room_count=9, has_nonsquare_rooms=False, has_doors=True, max_steps=1800
    ),
    "goal_locations_small": Level(),
    "object_locations_small": Level(has_apples=True),
}

SPAWN_CELLS_PER_ROOM = 5
ITEM_CELLS_PER_ROOM = 4  # candidate cells for the goal or an apple
MAX_ROOM_COUNT = max(level.max_room_count for level in LEVELS.values())
MAX_REGION_COUNT = 64  # each region contains one of the largest maze's 8x8 odd-coordinate cells
NO_DECAL = -1

STATE = np.dtype(
    [
        ("rng", "u8"),
        *((name, "i8") for name in Level._fields),
        # The player.
        ("x", "i8"),
        ("y", "i8"),
        ("velocity_x", "i8"),
        ("velocity_y", "i8"),
        ("heading", "i8"),  # clockwise from east, in [0, HEADING_COUNT)
        ("step_count", "i8"),  # in this episode
        ("respawn_count", "i8"),  # in this episode: one per goal, or per complete set of apples
        # The maze.
        ("cells", "u1", CELL_COUNT),  # cell types
        ("face_decals", "i1", FACE_COUNT),  # the decal index of each face, or NO_DECAL
        ("theme", "i8"),  # index of the rooms' wall and floor textures
        ("room_count", "i8"),
        ("spawn_cells", "i2", MAX_ROOM_COUNT * SPAWN_CELLS_PER_ROOM),
        ("item_cells", "i2", MAX_ROOM_COUNT * ITEM_CELLS_PER_ROOM),  # goal or apples, far to near
        ("item_count", "i8"),
        ("active_item_count", "i8"),  # collected items follow the active ones in `item_cells`
        # Scratch buffers for generation, since kernels cannot allocate.
        ("region_ids", "u1", CELL_COUNT),
        ("region_adjacency", "i8", MAX_REGION_COUNT),  # bitmasks of directly connected regions
        ("parents", "i2", CELL_COUNT),  # each cell's parent in the depth-first search
        ("candidates", "i2", FACE_COUNT),  # values to shuffle
        # Scratch buffers per screen column. A struct of arrays lets a row be rendered with SIMD.
        ("ray_x", "f4", WIDTH),
        ("ray_y", "f4", WIDTH),
        ("depth", "f4", WIDTH),  # of the wall or door, along the view direction
        ("hit_face", "u4", WIDTH),  # a door is recorded as a face of NO_CELL
        ("hit_u", "f4", WIDTH),  # texture coordinate, from 0 at the face's left edge to 1
        ("face_width", "f4", WIDTH),  # projected width in pixels, at this column's foreshortening
        ("wall_texel_index", "i4", WIDTH),  # of the first row below the horizon
        ("wall_texel_step", "f4", WIDTH),  # texels per screen row
        ("sky_texel_index", "i4", WIDTH),  # of the first row above the horizon
        ("room_row_mask", "i8", WIDTH),  # bit i: row i below the horizon shows a room's floor
        ("upper_row", "u4", WIDTH),  # texel indices, then texels, of the two current rows
        ("lower_row", "u4", WIDTH),
    ],
    align=True,
)
