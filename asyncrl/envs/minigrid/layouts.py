"""`reset`, which dispatches to a layout generator, and the generators of the simple layouts."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid import cells, grid_ops
from asyncrl.envs.minigrid.catalog import Family
from asyncrl.envs.minigrid.cells import BALL, EMPTY, GOAL, KEY, LAVA
from asyncrl.envs.minigrid.crossing import add_barriers
from asyncrl.envs.minigrid.grid_ops import Room, get_grid_bounds, random_int_between
from asyncrl.envs.minigrid.locked_rooms import generate_key_corridor, generate_unlock
from asyncrl.envs.minigrid.multi_room import generate_multi_room
from asyncrl.envs.minigrid.state import EAST, NO_POSITION, NORTH, SOUTH, WEST, to_position

HALLWAY_X = 4  # Memory: the column of the cue room's right wall


@register_jitable
def reset(env: Record, assets: np.ndarray) -> None:
    _clear_episode_state(env)
    if env.family == Family.EMPTY:
        _generate_empty(env)
    elif env.family == Family.DOOR_KEY:
        _generate_door_key(env)
    elif env.family == Family.RED_BLUE_DOORS:
        _generate_red_blue_doors(env)
    elif env.family == Family.MEMORY:
        _generate_memory(env)
    elif env.family == Family.FOUR_ROOMS:
        _generate_four_rooms(env)
    elif env.family == Family.CROSSING:
        _generate_empty(env)
        add_barriers(env)
    elif env.family == Family.LAVA_GAP:
        _generate_lava_gap(env)
    elif env.family == Family.DIST_SHIFT:
        _generate_dist_shift(env)
    elif env.family == Family.MULTI_ROOM:
        generate_multi_room(env)
    elif env.family == Family.KEY_CORRIDOR:
        generate_key_corridor(env)
    else:
        generate_unlock(env)


@register_jitable
def _clear_episode_state(env: Record) -> None:
    env.step_count = 0
    env.agent_position = NO_POSITION
    env.direction = EAST
    env.carrying = EMPTY
    for y in range(env.height):
        grid_ops.fill_row(env, y, 0, env.width - 1, EMPTY)
    if env.family != Family.MULTI_ROOM:  # which has no outer wall
        grid_ops.build_walls(env, get_grid_bounds(env))


@register_jitable
def _generate_empty(env: Record) -> None:
    env.grid[to_position(env.width - 2, env.height - 2)] = GOAL
    if env.is_random:
        grid_ops.spawn_agent(env, get_grid_bounds(env))
    else:
        env.agent_position = to_position(1, 1)


@register_jitable
def _generate_door_key(env: Record) -> None:
    env.grid[to_position(env.width - 2, env.height - 2)] = GOAL
    room = Room(0, 0, random_int_between(env, 1, env.width - 2), env.height - 1)
    grid_ops.build_walls(env, room)
    door_row = random_int_between(env, 0, env.height - 2)  # excludes the goal's row
    env.grid[to_position(room.right, door_row)] = cells.LOCKED_DOOR | cells.YELLOW
    grid_ops.spawn_agent(env, room)
    env.grid[grid_ops.sample_free_position(env, room)] = KEY | cells.YELLOW


@register_jitable
def _generate_red_blue_doors(env: Record) -> None:
    left = env.width // 4
    room = Room(left, 0, env.width - 1 - left, env.height - 1)
    grid_ops.build_walls(env, room)
    env.red_door_position = grid_ops.add_opening(env, room, WEST, cells.CLOSED_DOOR | cells.RED)
    env.target_position = grid_ops.add_opening(env, room, EAST, cells.CLOSED_DOOR | cells.BLUE)
    grid_ops.spawn_agent(env, room)


@register_jitable
def _generate_memory(env: Record) -> None:
    """Generate a cue room and a hallway to a T-junction, whose arms have a key and a ball."""
    y = env.height // 2
    end_x = random_int_between(env, HALLWAY_X, env.width - 1) if env.is_random else env.width - 2
    grid_ops.build_walls(env, Room(0, y - 2, HALLWAY_X, y + 2))
    grid_ops.build_walls(env, Room(HALLWAY_X, y - 1, end_x - 1, y + 1))
    grid_ops.build_walls(env, Room(end_x - 1, 0, end_x + 1, env.height - 1))
    grid_ops.fill_row(env, y, HALLWAY_X, end_x - 1, EMPTY)
    env.agent_position = to_position(random_int_between(env, 0, end_x), y)

    cue, distractor = (KEY, BALL) if random_int(env, 2) else (BALL, KEY)
    target_dy = 1 if random_int(env, 2) else -1
    env.grid[to_position(1, y - 1)] = cue | cells.GREEN
    env.grid[to_position(end_x, y + 2 * target_dy)] = cue | cells.GREEN
    env.grid[to_position(end_x, y - 2 * target_dy)] = distractor | cells.GREEN
    env.target_position = to_position(end_x, y + target_dy)
    env.failure_position = to_position(end_x, y - target_dy)


@register_jitable
def _generate_four_rooms(env: Record) -> None:
    x, y = env.width // 2, env.height // 2
    northwest_room, southeast_room = Room(0, 0, x, y), Room(x, y, 2 * x, 2 * y)
    grid_ops.build_walls(env, northwest_room)
    grid_ops.build_walls(env, southeast_room)
    grid_ops.add_opening(env, northwest_room, EAST, EMPTY)
    grid_ops.add_opening(env, northwest_room, SOUTH, EMPTY)
    grid_ops.add_opening(env, southeast_room, WEST, EMPTY)
    grid_ops.add_opening(env, southeast_room, NORTH, EMPTY)
    grid_ops.spawn_agent(env, get_grid_bounds(env))
    env.grid[grid_ops.sample_free_position(env, get_grid_bounds(env))] = GOAL


@register_jitable
def _generate_lava_gap(env: Record) -> None:
    _generate_empty(env)
    x = random_int_between(env, 1, env.width - 2)
    grid_ops.fill_column(env, x, 1, env.height - 2, LAVA)
    env.grid[to_position(x, random_int_between(env, 0, env.height - 1))] = EMPTY


@register_jitable
def _generate_dist_shift(env: Record) -> None:
    env.agent_position = to_position(1, 1)
    env.grid[to_position(env.width - 2, 1)] = GOAL
    grid_ops.fill_row(env, 1, 3, env.width - 4, LAVA)
    grid_ops.fill_row(env, env.lava_row, 3, env.width - 4, LAVA)
