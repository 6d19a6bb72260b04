"""Random generation of a maze: its rooms and corridors, its decoration and its open doors.

Rooms and corridors start on odd rows and columns. The cells between them are walls unless they
are carved out.
"""

from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int, shuffle
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import grid, state
from asyncrl.envs.maze.grid import CELL_COUNT, NEIGHBOR_OFFSETS, NO_CELL, STRIDE, WALL
from asyncrl.envs.maze.state import ITEM_CELLS_PER_ROOM, SPAWN_CELLS_PER_ROOM
from asyncrl.envs.maze.textures import THEME_COUNT, WALL_DECAL_COUNT

ROOM_SHAPES = ((3, 3), (3, 3), (3, 5), (5, 3))
MAX_REJECTION_COUNT = 1000
FACES_PER_DECAL = 10
UNVISITED = -1  # in `env.parents`


@register_jitable
def generate_maze(env: Record) -> None:
    """Set `cells`, `room_count` and `spawn_cells`, and list the candidates in `item_cells`."""
    for cell in range(CELL_COUNT):
        env.cells[cell] = WALL
        env.parents[cell] = NO_CELL
    _generate_rooms(env)
    _carve_corridors(env)
    _connect_regions(env)
    _fill_dead_ends(env)


@register_jitable
def decorate_maze(env: Record) -> None:
    """Sample the theme, and assign distinct landmark decals to a random subset of wall faces."""
    env.theme = random_int(env, THEME_COUNT)
    remaining_face_count = 0
    for face in range(grid.FACE_COUNT):
        env.face_decals[face] = state.NO_DECAL
        remaining_face_count += _is_wall_face(env, face)

    for decal in range(WALL_DECAL_COUNT):
        env.candidates[decal] = decal
    shuffle(env, env.candidates[:WALL_DECAL_COUNT])
    remaining_decal_count = remaining_face_count // FACES_PER_DECAL
    for face in range(grid.FACE_COUNT):
        if _is_wall_face(env, face):
            if random_int(env, remaining_face_count) < remaining_decal_count:
                remaining_decal_count -= 1
                env.face_decals[face] = env.candidates[remaining_decal_count]
            remaining_face_count -= 1


@register_jitable
def randomize_doors(env: Record, spawn_cell: int, goal_cell: int) -> None:
    """Open the doors on a random path to `goal_cell` and half of the others; close the rest."""
    for cell in range(CELL_COUNT):
        if env.cells[cell] == grid.OPEN_DOOR:
            env.cells[cell] = grid.CLOSED_DOOR
    _open_doors_on_path(env, spawn_cell, goal_cell)
    _open_half_of_doors(env)


@register_jitable
def _generate_rooms(env: Record) -> None:
    env.room_count = rejection_count = 0
    while env.room_count < env.max_room_count and rejection_count < MAX_REJECTION_COUNT:
        shape_index = random_int(env, len(ROOM_SHAPES)) if env.has_nonsquare_rooms else 0
        width, height = ROOM_SHAPES[shape_index]
        column = 1 + 2 * random_int(env, (env.grid_size - width) // 2)
        row = 1 + 2 * random_int(env, (env.grid_size - height) // 2)
        if _is_area_solid(env, row * STRIDE + column, width, height):
            _add_room(env, row * STRIDE + column, width, height)
        else:
            rejection_count += 1


@register_jitable
def _is_area_solid(env: Record, top_left: int, width: int, height: int) -> bool:
    for row in range(0, height, 2):
        for column in range(0, width, 2):
            if env.cells[top_left + row * STRIDE + column] != WALL:
                return False
    return True


@register_jitable
def _add_room(env: Record, top_left: int, width: int, height: int) -> None:
    for i in range(width * height):
        cell = top_left + i // width * STRIDE + i % width
        env.cells[cell] = grid.ROOM
        env.region_ids[cell] = env.room_count
        env.candidates[i] = cell
    shuffle(env, env.candidates[: width * height])
    for i in range(SPAWN_CELLS_PER_ROOM):
        env.spawn_cells[env.room_count * SPAWN_CELLS_PER_ROOM + i] = env.candidates[i]
    for i in range(ITEM_CELLS_PER_ROOM):
        item_cell = env.candidates[SPAWN_CELLS_PER_ROOM + i]
        env.item_cells[env.room_count * ITEM_CELLS_PER_ROOM + i] = item_cell
    env.room_count += 1


@register_jitable
def _carve_corridors(env: Record) -> None:
    for row in range(1, env.grid_size, 2):
        for cell in range(row * STRIDE + 1, row * STRIDE + env.grid_size, 2):
            if env.cells[cell] == WALL:
                env.parents[cell] = UNVISITED
    region_id = env.room_count
    for cell in range(CELL_COUNT):
        if env.parents[cell] == UNVISITED:
            _carve_region(env, cell, region_id)
            region_id += 1


@register_jitable
def _carve_region(env: Record, cell: int, region_id: int) -> None:
    env.parents[cell] = NO_CELL
    previous_cell = cell
    while cell != NO_CELL:
        env.cells[cell] = env.cells[(previous_cell + cell) // 2] = grid.CORRIDOR
        env.region_ids[cell] = region_id
        previous_cell, cell = cell, _step_random_dfs(env, cell, 2)


@register_jitable
def _step_random_dfs(env: Record, cell: int, distance: int) -> int:
    """Advance a randomized depth-first search from `cell`, and return its next cell.

    The search moves to a random UNVISITED cell that is `distance` cells away, and records `cell`
    in `env.parents`. If there is none it backtracks, from the root to NO_CELL.
    """
    next_cell, candidate_count = NO_CELL, 0
    for offset in NEIGHBOR_OFFSETS:
        if env.parents[cell + distance * offset] == UNVISITED:
            candidate_count += 1
            if random_int(env, candidate_count) == 0:  # reservoir sampling
                next_cell = cell + distance * offset
    if next_cell == NO_CELL:
        return env.parents[cell]
    env.parents[next_cell] = cell
    return next_cell


@register_jitable
def _connect_regions(env: Record) -> None:
    """Replace one random wall between each pair of adjacent regions with a door or a corridor."""
    for region_id in range(state.MAX_REGION_COUNT):
        env.region_adjacency[region_id] = 1 << region_id
    wall_count = 0
    for row in range(1, env.grid_size - 1):
        for column in range(1 + row % 2, env.grid_size - 1, 2):
            env.candidates[wall_count] = row * STRIDE + column
            wall_count += 1
    shuffle(env, env.candidates[:wall_count])
    for i in range(wall_count):
        cell = env.candidates[i]
        offset = STRIDE if cell % 2 else 1
        region_a, region_b = env.region_ids[cell - offset], env.region_ids[cell + offset]
        if not env.region_adjacency[region_a] & (1 << region_b):
            env.region_adjacency[region_a] |= 1 << region_b
            env.region_adjacency[region_b] |= 1 << region_a
            env.cells[cell] = grid.CLOSED_DOOR if env.has_doors else grid.CORRIDOR


@register_jitable
def _fill_dead_ends(env: Record) -> None:
    for start_cell in range(CELL_COUNT):
        cell = start_cell
        while env.cells[cell] != WALL:
            exit_count, exit_cell = 0, NO_CELL
            for offset in NEIGHBOR_OFFSETS:
                if env.cells[cell + offset] != WALL:
                    exit_count, exit_cell = exit_count + 1, cell + offset
            if exit_count > 1:
                break
            env.cells[cell] = WALL
            cell = exit_cell


@register_jitable
def _is_wall_face(env: Record, face: int) -> bool:
    cell, direction = face // 4, face % 4
    return env.cells[cell] != WALL and env.cells[cell + NEIGHBOR_OFFSETS[direction]] == WALL


@register_jitable
def _open_doors_on_path(env: Record, spawn_cell: int, goal_cell: int) -> None:
    for cell in range(CELL_COUNT):
        env.parents[cell] = NO_CELL if env.cells[cell] == WALL else UNVISITED
    env.parents[spawn_cell] = NO_CELL
    cell = spawn_cell
    while cell != goal_cell:
        cell = _step_random_dfs(env, cell, 1)
    while cell != NO_CELL:
        if env.cells[cell] == grid.CLOSED_DOOR:
            env.cells[cell] = grid.OPEN_DOOR
        cell = env.parents[cell]


@register_jitable
def _open_half_of_doors(env: Record) -> None:
    closed_count = 0
    for cell in range(CELL_COUNT):
        if env.cells[cell] == grid.CLOSED_DOOR:
            env.candidates[closed_count] = cell
            closed_count += 1
    shuffle(env, env.candidates[:closed_count])
    for i in range(closed_count // 2):
        env.cells[env.candidates[i]] = grid.OPEN_DOOR
