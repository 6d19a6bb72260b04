"""The Unlock and KeyCorridor layouts: a grid of equal rooms, one of which is locked."""

from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid import cells, grid_ops, state
from asyncrl.envs.minigrid.catalog import Family
from asyncrl.envs.minigrid.cells import BALL, CLOSED_DOOR, COLOR_COUNT, EMPTY, KEY, LOCKED_DOOR
from asyncrl.envs.minigrid.grid_ops import Room, add_opening, sample_free_position
from asyncrl.envs.minigrid.state import EAST, NEIGHBOR_OFFSETS, SOUTH, WEST, to_position

# Rooms are indexed in row-major order, and a set of rooms is a bitmask.
COLUMN_COUNT = 3
LEFT, MIDDLE, RIGHT = range(COLUMN_COUNT)


@register_jitable
def generate_unlock(env: Record) -> None:
    """Generate two rooms with a locked door between them. The agent and key are in the left one."""
    start_room, locked_room = _get_room(env, LEFT), _get_room(env, MIDDLE)
    grid_ops.build_walls(env, start_room)
    color = random_int(env, COLOR_COUNT)
    env.target_position = add_opening(env, start_room, EAST, LOCKED_DOOR | color)
    if env.is_blocked:
        env.grid[env.target_position + NEIGHBOR_OFFSETS[WEST]] = BALL | random_int(env, COLOR_COUNT)
    if env.family == Family.UNLOCK_PICKUP:
        box = cells.BOX | random_int(env, COLOR_COUNT)
        env.grid[_sample_off_center_position(env, locked_room)] = box
    env.grid[sample_free_position(env, start_room)] = KEY | color
    _spawn_facing_no_object(env, start_room)


@register_jitable
def generate_key_corridor(env: Record) -> None:
    """Generate a corridor, with the key in a left room and a ball in a locked right room."""
    row_count = (env.height - 1) // (env.room_size - 1)
    for index in range(row_count * COLUMN_COUNT):
        room = _get_room(env, index)
        grid_ops.build_walls(env, room)
        if index % COLUMN_COUNT == MIDDLE and room.top > 0:
            grid_ops.fill_row(env, room.top, room.left + 1, room.right - 1, EMPTY)
    locked_index = random_int(env, row_count) * COLUMN_COUNT + RIGHT
    color = random_int(env, COLOR_COUNT)
    add_opening(env, _get_room(env, locked_index), WEST, LOCKED_DOOR | color)
    ball = BALL | random_int(env, COLOR_COUNT)
    env.grid[sample_free_position(env, _get_room(env, locked_index))] = ball
    key_room = _get_room(env, random_int(env, row_count) * COLUMN_COUNT + LEFT)
    env.grid[sample_free_position(env, key_room)] = KEY | color
    _spawn_facing_no_object(env, _get_room(env, row_count // 2 * COLUMN_COUNT + MIDDLE))
    _connect_rooms(env, row_count * COLUMN_COUNT, locked_index)


@register_jitable
def _get_room(env: Record, index: int) -> Room:
    span = env.room_size - 1
    left, top = index % COLUMN_COUNT * span, index // COLUMN_COUNT * span
    return Room(left, top, left + span, top + span)


@register_jitable
def _sample_off_center_position(env: Record, room: Room) -> int:
    """Sample a free position that is not at or next to the center of `room`, as in `minigrid`."""
    center = to_position(room.left + env.room_size // 2, room.top + env.room_size // 2)
    while True:
        position = sample_free_position(env, room)
        if abs(position - center) not in (0, NEIGHBOR_OFFSETS[EAST], NEIGHBOR_OFFSETS[SOUTH]):
            return position


@register_jitable
def _spawn_facing_no_object(env: Record, room: Room) -> None:
    while True:
        env.agent_position = state.NO_POSITION  # so that a retry can sample the same position
        grid_ops.spawn_agent(env, room)
        if env.grid[env.agent_position + NEIGHBOR_OFFSETS[env.direction]] in (EMPTY, cells.WALL):
            return


@register_jitable
def _connect_rooms(env: Record, room_count: int, locked_index: int) -> None:
    """Add doors to random walls, except those of the locked room, until all rooms are reachable."""
    east_mask = 1 << (locked_index - 1)  # the rooms with an opening on that side
    south_mask = 0
    for index in range(MIDDLE, room_count - COLUMN_COUNT, COLUMN_COUNT):
        south_mask |= 1 << index
    while _find_reachable_rooms(east_mask, south_mask) != (1 << room_count) - 1:
        index = random_int(env, room_count)
        bit = 1 << index
        if random_int(env, 2):
            if index % COLUMN_COUNT == RIGHT or east_mask & bit:
                continue
            side = EAST
            east_mask |= bit
        else:
            neighbor = index + COLUMN_COUNT
            if neighbor >= room_count or locked_index in (index, neighbor) or south_mask & bit:
                continue
            side = SOUTH
            south_mask |= bit
        add_opening(env, _get_room(env, index), side, CLOSED_DOOR | random_int(env, COLOR_COUNT))


@register_jitable
def _find_reachable_rooms(east_mask: int, south_mask: int) -> int:
    """Return the bitmask of the rooms that a flood fill from the corridor reaches."""
    mask, previous_mask = 1 << MIDDLE, 0
    while mask != previous_mask:
        previous_mask = mask
        mask |= (mask & east_mask) << 1 | (mask >> 1) & east_mask
        mask |= (mask & south_mask) << COLUMN_COUNT | (mask >> COLUMN_COUNT) & south_mask
    return mask
