"""Grid drawing and sampling primitives for the layout generators."""

from typing import NamedTuple

from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid.cells import EMPTY, WALL
from asyncrl.envs.minigrid.state import EAST, SOUTH, WEST, to_position


class Room(NamedTuple):
    """The columns and rows of a room's four walls."""

    left: int
    top: int
    right: int
    bottom: int


@register_jitable
def get_grid_bounds(env: Record) -> Room:
    return Room(0, 0, env.width - 1, env.height - 1)


@register_jitable
def random_int_between(env: Record, low: int, high: int) -> int:
    """Return a uniform random integer in (low, high), such as a column between two walls."""
    return low + 1 + random_int(env, high - low - 1)


@register_jitable
def fill_row(env: Record, y: int, left: int, right: int, cell: int) -> None:
    """Set row `y` to `cell`, from `left` to `right` inclusive."""
    for x in range(left, right + 1):
        env.grid[to_position(x, y)] = cell


@register_jitable
def fill_column(env: Record, x: int, top: int, bottom: int, cell: int) -> None:
    """Set column `x` to `cell`, from `top` to `bottom` inclusive."""
    for y in range(top, bottom + 1):
        env.grid[to_position(x, y)] = cell


@register_jitable
def build_walls(env: Record, room: Room) -> None:
    fill_row(env, room.top, room.left, room.right, WALL)
    fill_row(env, room.bottom, room.left, room.right, WALL)
    fill_column(env, room.left, room.top, room.bottom, WALL)
    fill_column(env, room.right, room.top, room.bottom, WALL)


@register_jitable
def sample_wall_cell(env: Record, room: Room, side: int) -> tuple[int, int]:
    """Return the (x, y) of a random non-corner cell in the wall of `room` in direction `side`."""
    if side in (EAST, WEST):
        x = room.right if side == EAST else room.left
        return x, random_int_between(env, room.top, room.bottom)
    x = random_int_between(env, room.left, room.right)
    return x, room.bottom if side == SOUTH else room.top


@register_jitable
def add_opening(env: Record, room: Room, side: int, cell: int) -> int:
    """Set a random cell of the wall on `side` to `cell`, a door or EMPTY; return its position."""
    x, y = sample_wall_cell(env, room, side)
    env.grid[to_position(x, y)] = cell
    return to_position(x, y)


@register_jitable
def sample_free_position(env: Record, room: Room) -> int:
    """Return a random empty position, not the agent's, in `room` or in a gap in its walls."""
    while True:
        x = random_int_between(env, room.left - 1, room.right + 1)
        y = random_int_between(env, room.top - 1, room.bottom + 1)
        position = to_position(x, y)
        if env.grid[position] == EMPTY and position != env.agent_position:
            return position


@register_jitable
def spawn_agent(env: Record, room: Room) -> None:
    """Set the agent's pose to a random free position in `room` and a random direction."""
    env.agent_position = sample_free_position(env, room)
    env.direction = random_int(env, 4)
