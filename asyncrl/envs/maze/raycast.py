"""DDA raycasting: finds the wall or closed door that each screen column shows."""

import math

import numpy as np
from numba.extending import register_jitable
from numpy import float32

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import camera, grid
from asyncrl.envs.maze.camera import EYE_HEIGHT, FOCAL_LENGTH, HALF, HORIZON, ONE, to_cell_units
from asyncrl.envs.maze.grid import CELL_SIZE, CLOSED_DOOR, NO_CELL, ROOM, STRIDE, WALL

EPSILON = float32(1e-6)


@register_jitable
def cast_rays(env: Record, tables: Record, columns: range) -> None:
    """For each of `columns`, write the ray, its depth, `room_row_mask` and the hit to `env`."""
    cos, sin = camera.get_view_direction(env, tables)
    for column in columns:
        env.ray_x[column] = cos - sin * tables.ray_slopes[column]
        env.ray_y[column] = sin + cos * tables.ray_slopes[column]
    start_cell = grid.get_cell_index(env.x, env.y)
    x, y = to_cell_units(env.x % CELL_SIZE), to_cell_units(env.y % CELL_SIZE)
    for column in columns:
        cell, is_x_side = _trace_ray(env, column, start_cell, x, y)
        _set_hit(env, column, cell, is_x_side, x, y)


@register_jitable
def _trace_ray(env: Record, column: int, cell: int, x: float32, y: float32) -> tuple[int, bool]:
    """Traverse the grid from the offset (x, y) in `cell`, and set `depth` and `room_row_mask`.

    Returns:
        The last cell before the wall, or NO_CELL for a door, and whether the surface that the ray
        hit is perpendicular to the x axis.
    """
    step_x, delta_x, next_x = _init_dda_axis(x, env.ray_x[column], 1)
    step_y, delta_y, next_y = _init_dda_axis(y, env.ray_y[column], STRIDE)
    cell_type = env.cells[np.uint64(cell)]
    room_row_mask = -1 if cell_type == ROOM else 0
    while True:
        if cell_type == CLOSED_DOOR:
            is_x_side = cell % 2 == 0
            depth = next_x - HALF * delta_x if is_x_side else next_y - HALF * delta_y
            if 0 < depth < min(next_x, next_y):
                cell = NO_CELL
                break
        is_x_side, depth = next_x < next_y, min(next_x, next_y)
        next_cell = cell + (step_x if is_x_side else step_y)
        next_type = env.cells[np.uint64(next_cell)]
        if next_type == WALL:
            break
        if (next_type == ROOM) != (cell_type == ROOM):
            room_row_mask ^= (1 << _count_floor_rows_beyond(depth)) - 1
        next_x, next_y = (next_x + delta_x, next_y) if is_x_side else (next_x, next_y + delta_y)
        cell, cell_type = next_cell, next_type
    env.depth[column], env.room_row_mask[column] = depth, room_row_mask
    return cell, is_x_side


@register_jitable
def _init_dda_axis(origin: float32, ray: float32, stride: int) -> tuple[int, float32, float32]:
    """Return the cell index step, the depth between grid lines, and the first line's depth."""
    delta = ONE / max(abs(ray), EPSILON)
    return (stride, delta, delta * (ONE - origin)) if ray > 0 else (-stride, delta, delta * origin)


@register_jitable
def _count_floor_rows_beyond(depth: float32) -> int:
    """Return the number of rows below the horizon whose floor is farther than `depth`."""
    return int(min(EYE_HEIGHT * FOCAL_LENGTH / max(depth, EPSILON) + HALF, float32(HORIZON)))


@register_jitable
def _set_hit(env: Record, column: int, cell: int, is_x_side: bool, x: float32, y: float32) -> None:
    ray_x, ray_y, depth = env.ray_x[column], env.ray_y[column], env.depth[column]
    if is_x_side:
        direction = grid.EAST if ray_x > 0 else grid.WEST
        normal_component, u = ray_x, y + depth * ray_y
    else:
        direction = grid.SOUTH if ray_y > 0 else grid.NORTH
        normal_component, u = ray_y, -x - depth * ray_x
    u = u if normal_component > 0 else -u  # so that u increases from left to right
    env.hit_face[column] = 4 * cell + direction
    env.hit_u[column] = u - float32(math.floor(u))
    env.face_width[column] = FOCAL_LENGTH * abs(normal_component) / depth
