"""The transition function: movement, collisions, rewards and respawning.

The player is an axis-aligned square that slides along walls and closed doors.
"""

import math
from enum import IntEnum

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int, shuffle
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import grid
from asyncrl.envs.maze.generation import decorate_maze, generate_maze, randomize_doors
from asyncrl.envs.maze.grid import CELL_SIZE, HALF_CELL, HEADING_COUNT, STRIDE, get_cell_center
from asyncrl.envs.maze.state import ITEM_CELLS_PER_ROOM, SPAWN_CELLS_PER_ROOM
from asyncrl.spec import TRUNCATED


class Action(IntEnum):
    FORWARD = 0
    BACK = 1
    STRAFE_LEFT = 2
    STRAFE_RIGHT = 3
    TURN_LEFT = 4
    TURN_RIGHT = 5
    FORWARD_LEFT = 6
    FORWARD_RIGHT = 7
    FIRE = 8  # no-op


# Indexed by action: the signs of the forward acceleration, rightward acceleration and right turn.
CONTROLS = (
    (1, 0, 0),
    (-1, 0, 0),
    (0, -1, 0),
    (0, 1, 0),
    (0, 0, -1),
    (0, 0, 1),
    (1, 0, -1),
    (1, 0, 1),
    (0, 0, 0),
)

TURN_RATE = round(8.45 / 360 * HEADING_COUNT)  # per step
MAX_SPEED = round(0.205 * CELL_SIZE)  # per step
MIN_SPEED = MAX_SPEED // 25  # a lower speed is set to 0
ACCELERATION = round(0.58 * MAX_SPEED)  # with friction, this reaches MAX_SPEED in the third step
PLAYER_RADIUS = round(0.15 * CELL_SIZE)
PICKUP_DISTANCE = round(0.42 * CELL_SIZE)  # per axis, since the player and the items are squares

GOAL_REWARD = 10.0
APPLE_REWARD = 1.0


@register_jitable
def reset(env: Record, assets: np.ndarray) -> None:
    env.step_count = env.respawn_count = 0
    generate_maze(env)
    decorate_maze(env)
    candidate_count = env.room_count * ITEM_CELLS_PER_ROOM
    shuffle(env, env.item_cells[:candidate_count])
    env.item_count = candidate_count // 2 if env.has_apples else 1
    _spawn_player(env)


@register_jitable
def step(env: Record, assets: np.ndarray, action: int) -> tuple[float, int]:
    _move_player(env, assets[0], action)
    _sort_items(env)
    reward = 0.0
    if _is_in_pickup_range(env, env.item_cells[env.active_item_count - 1]):
        reward = APPLE_REWARD if env.has_apples else GOAL_REWARD
        env.active_item_count -= 1
        if env.active_item_count == 0:
            env.respawn_count += 1
            _spawn_player(env)
    env.step_count += 1
    return reward, TRUNCATED if env.step_count >= env.max_steps else 0


@register_jitable
def _spawn_player(env: Record) -> None:
    cell = int(env.spawn_cells[random_int(env, env.room_count * SPAWN_CELLS_PER_ROOM)])
    env.x, env.y = get_cell_center(cell)
    env.velocity_x = env.velocity_y = 0
    env.heading = random_int(env, HEADING_COUNT)
    env.active_item_count = env.item_count
    _sort_items(env)
    if env.has_doors:
        randomize_doors(env, cell, env.item_cells[0])


@register_jitable
def _sort_items(env: Record) -> None:
    """Sort the active items far to near, which is the draw order. Only the last can be in range."""
    for unsorted_index in range(1, env.active_item_count):
        cell, index = env.item_cells[unsorted_index], unsorted_index
        distance = _get_squared_distance(env, cell)
        while index > 0 and _get_squared_distance(env, env.item_cells[index - 1]) < distance:
            env.item_cells[index] = env.item_cells[index - 1]
            index -= 1
        env.item_cells[index] = cell


@register_jitable
def _get_squared_distance(env: Record, cell: int) -> int:
    x, y = get_cell_center(cell)
    return (x - env.x) * (x - env.x) + (y - env.y) * (y - env.y)


@register_jitable
def _is_in_pickup_range(env: Record, cell: int) -> bool:
    x, y = get_cell_center(cell)
    return abs(x - env.x) < PICKUP_DISTANCE and abs(y - env.y) < PICKUP_DISTANCE


@register_jitable
def _move_player(env: Record, tables: Record, action: int) -> None:
    forward, strafe, turn = CONTROLS[action]
    env.heading = (env.heading + turn * TURN_RATE) % HEADING_COUNT
    cos, sin = tables.cos[env.heading], tables.sin[env.heading]
    _update_velocity(env, forward * cos - strafe * sin, forward * sin + strafe * cos)
    env.velocity_x = _clip_move(env, env.velocity_x, env.x, env.y, 1, STRIDE)
    env.x += env.velocity_x
    env.velocity_y = _clip_move(env, env.velocity_y, env.y, env.x, STRIDE, 1)
    env.y += env.velocity_y


@register_jitable
def _update_velocity(env: Record, direction_x: int, direction_y: int) -> None:
    """Scale the velocity by 2/3 for friction; accelerate along a direction of length CELL_SIZE."""
    x = _scale_int(env.velocity_x, 2, 3) + _scale_int(direction_x, ACCELERATION, CELL_SIZE)
    y = _scale_int(env.velocity_y, 2, 3) + _scale_int(direction_y, ACCELERATION, CELL_SIZE)
    speed = int(math.sqrt(float(x * x + y * y)))  # sqrt rounds identically on every device
    if speed > MAX_SPEED:
        x, y = _scale_int(x, MAX_SPEED, speed), _scale_int(y, MAX_SPEED, speed)
    elif speed < MIN_SPEED:
        x = y = 0
    env.velocity_x, env.velocity_y = x, y


@register_jitable
def _scale_int(value: int, numerator: int, denominator: int) -> int:
    """Return `value * numerator / denominator`, rounded toward 0 to avoid a directional bias."""
    magnitude = abs(value) * numerator // denominator
    return magnitude if value > 0 else -magnitude


@register_jitable
def _clip_move(
    env: Record, delta: int, position: int, lateral_position: int, stride: int, lateral_stride: int
) -> int:
    """Clip the displacement `delta` along one axis so that it ends at the first obstacle.

    `position` and `stride` are the player's coordinate and the cell index stride on that axis; the
    `lateral_` parameters are those on the other axis. Wall faces and doors lie on multiples of
    HALF_CELL, and `delta` crosses at most one such boundary.
    """
    sign = 1 if delta > 0 else -1
    leading_edge = position + sign * PLAYER_RADIUS
    clearance = -sign * leading_edge % HALF_CELL
    if abs(delta) <= clearance:
        return delta
    boundary = leading_edge + sign * clearance
    grid_index = (boundary + sign) // CELL_SIZE
    is_door_plane = grid_index % 2 == 0 and boundary % CELL_SIZE == HALF_CELL
    for corner in (lateral_position - PLAYER_RADIUS, lateral_position + PLAYER_RADIUS - 1):
        cell_type = env.cells[grid_index * stride + corner // CELL_SIZE * lateral_stride]
        if cell_type == grid.WALL or (cell_type == grid.CLOSED_DOOR and is_door_plane):
            return sign * clearance
    return delta
