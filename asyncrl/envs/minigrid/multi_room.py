"""The MultiRoom layout: a chain of rooms, each with a door from the previous room."""

from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid import grid_ops
from asyncrl.envs.minigrid.cells import CLOSED_DOOR, COLOR_COUNT, GOAL
from asyncrl.envs.minigrid.grid_ops import Room, random_int_between
from asyncrl.envs.minigrid.state import EAST, SOUTH, WEST, to_position

MIN_ROOM_SIZE = 4
MAX_ATTEMPT_COUNT = 8  # per room, before the whole chain is resampled
NO_DIRECTION = -1


@register_jitable
def generate_multi_room(env: Record) -> None:
    while not _try_sample_chain(env):
        pass
    for index in range(env.room_count):
        grid_ops.build_walls(env, _get_room(env, index))
    color = random_int(env, COLOR_COUNT)
    for index in range(1, env.room_count):
        env.grid[env.door_positions[index]] = CLOSED_DOOR | color
        color = (color + random_int_between(env, 0, COLOR_COUNT)) % COLOR_COUNT  # any other color
    grid_ops.spawn_agent(env, _get_room(env, 0))
    env.grid[grid_ops.sample_free_position(env, _get_room(env, env.room_count - 1))] = GOAL


@register_jitable
def _try_sample_chain(env: Record) -> bool:
    """Sample `env.rooms` and `env.door_positions`, and return whether all rooms fit."""
    left, top = random_int(env, env.width - 2), random_int(env, env.height - 2)
    first_room = Room(left, top, left + _sample_span(env), top + _sample_span(env))
    if not _try_add_room(env, 0, first_room):
        return False
    direction = EAST
    for index in range(1, env.room_count):
        direction = _extend_chain(env, index, direction)
        if direction == NO_DIRECTION:
            return False
    return True


@register_jitable
def _extend_chain(env: Record, index: int, direction: int) -> int:
    """Add room `index` in `direction` or perpendicular to it; return that side or NO_DIRECTION."""
    for _ in range(MAX_ATTEMPT_COUNT):
        side = (direction + random_int(env, 3) - 1) % 4
        x, y = grid_ops.sample_wall_cell(env, _get_room(env, index - 1), side)
        if _try_add_room(env, index, _sample_adjacent_room(env, x, y, side)):
            env.door_positions[index] = to_position(x, y)
            return side
    return NO_DIRECTION


@register_jitable
def _sample_adjacent_room(env: Record, x: int, y: int, direction: int) -> Room:
    """Sample a room that is entered in `direction` through a door at (x, y)."""
    span_x, span_y = _sample_span(env), _sample_span(env)
    if direction in (EAST, WEST):
        left = x if direction == EAST else x - span_x
        top = random_int_between(env, y - span_y, y)
    else:
        left = random_int_between(env, x - span_x, x)
        top = y if direction == SOUTH else y - span_y
    return Room(left, top, left + span_x, top + span_y)


@register_jitable
def _sample_span(env: Record) -> int:
    """Sample the distance between a room's opposite walls."""
    return random_int_between(env, MIN_ROOM_SIZE - 1, env.room_size + 1) - 1


@register_jitable
def _try_add_room(env: Record, index: int, room: Room) -> bool:
    """Store `room` in `env.rooms[index]` if it fits, and return whether it does.

    The margins are asymmetric, as in `minigrid`: the grid's last row must be free, and so must one
    column to the right of the room and one row below it.
    """
    if room.left < 0 or room.top < 0 or room.right >= env.width or room.bottom >= env.height - 1:
        return False
    for other_index in range(index - 1):  # room `index - 1` shares a wall with `room`
        other_room = _get_room(env, other_index)
        overlaps_x = other_room.left <= room.right + 1 and room.left <= other_room.right
        overlaps_y = other_room.top <= room.bottom + 1 and room.top <= other_room.bottom
        if overlaps_x and overlaps_y:
            return False
    for edge in range(len(room)):
        env.rooms[index, edge] = room[edge]
    return True


@register_jitable
def _get_room(env: Record, index: int) -> Room:
    return Room(env.rooms[index, 0], env.rooms[index, 1], env.rooms[index, 2], env.rooms[index, 3])
