"""The native MiniGrid tasks by Gymnasium id. Imported at startup, so it avoids Numba and torch."""

from enum import IntEnum, auto
from typing import NamedTuple

from asyncrl.spec import EnvSpec, Leaf

VIEW_SIZE = 7  # side length of the agent's square view

SPEC = EnvSpec(
    observations={
        "obs.image": Leaf(
            "categories",
            (VIEW_SIZE, VIEW_SIZE, 3),
            "uint8",
            path=("image",),
            low=(0, 0, 0) * VIEW_SIZE**2,
            high=(10, 5, 2) * VIEW_SIZE**2,  # object, color, state
        )
    },
    actions={"action": Leaf("categories", (), "int64", low=(0,), high=(6,))},
)


class Family(IntEnum):
    """Selects a task's layout generator and termination condition."""

    EMPTY = auto()
    DOOR_KEY = auto()
    RED_BLUE_DOORS = auto()
    MEMORY = auto()
    FOUR_ROOMS = auto()
    CROSSING = auto()
    LAVA_GAP = auto()
    DIST_SHIFT = auto()
    MULTI_ROOM = auto()
    UNLOCK = auto()
    UNLOCK_PICKUP = auto()
    KEY_CORRIDOR = auto()


class Task(NamedTuple):
    """The settings of a task. Sizes include the walls."""

    family: Family
    width: int
    height: int
    max_steps: int
    see_through_walls: bool = False
    is_random: bool = False  # Empty: the start pose is random; Memory: the hallway's length
    barrier_count: int = 0  # Crossing: number of obstacle lines
    has_lava: bool = False  # Crossing: the barriers are lava instead of walls
    lava_row: int = 0  # DistShift: the row of the second lava strip
    room_count: int = 0  # MultiRoom
    room_size: int = 0  # side length of a room; in MultiRoom, the maximum
    is_blocked: bool = False  # UnlockPickup: a ball is in front of the door


def _make_empty(size: int, is_random: bool = False) -> Task:
    return Task(Family.EMPTY, size, size, 4 * size**2, see_through_walls=True, is_random=is_random)


def _make_memory(size: int, is_random: bool = False) -> Task:
    return Task(Family.MEMORY, size, size, 5 * size**2, is_random=is_random)


def _make_crossing(size: int, barrier_count: int, has_lava: bool = False) -> Task:
    task = Task(Family.CROSSING, size, size, 4 * size**2)
    return task._replace(barrier_count=barrier_count, has_lava=has_lava)


def _make_red_blue_doors(size: int) -> Task:
    return Task(Family.RED_BLUE_DOORS, 2 * size, size, 20 * size**2)


def _make_multi_room(room_count: int, size: int) -> Task:
    return Task(Family.MULTI_ROOM, 25, 25, 20 * room_count, room_count=room_count, room_size=size)


def _make_unlock(family: Family, is_blocked: bool = False) -> Task:
    return Task(family, 11, 6, 576 if is_blocked else 288, room_size=6, is_blocked=is_blocked)


def _make_key_corridor(room_size: int, row_count: int) -> Task:
    width, height = 3 * (room_size - 1) + 1, row_count * (room_size - 1) + 1
    return Task(Family.KEY_CORRIDOR, width, height, 30 * room_size**2, room_size=room_size)


_CROSSINGS = (9, 1), (9, 2), (9, 3), (11, 5)  # size, barrier count
_CORRIDORS = (3, 1), (3, 2), (3, 3), (4, 3), (5, 3), (6, 3)  # room size, row count

_TASKS_BY_NAME = {
    **{f"Empty-{s}x{s}-v0": _make_empty(s) for s in (5, 6, 8, 16)},
    **{f"Empty-Random-{s}x{s}-v0": _make_empty(s, is_random=True) for s in (5, 6)},
    **{f"DoorKey-{s}x{s}-v0": Task(Family.DOOR_KEY, s, s, 10 * s**2) for s in (5, 6, 8, 16)},
    **{f"RedBlueDoors-{s}x{s}-v0": _make_red_blue_doors(s) for s in (6, 8)},
    **{f"MemoryS{s}-v0": _make_memory(s) for s in (7, 9, 11, 13)},
    **{f"MemoryS{s}Random-v0": _make_memory(s, is_random=True) for s in (13, 17)},
    "FourRooms-v0": Task(Family.FOUR_ROOMS, 19, 19, 100),
    **{f"LavaCrossingS{s}N{n}-v0": _make_crossing(s, n, has_lava=True) for s, n in _CROSSINGS},
    **{f"SimpleCrossingS{s}N{n}-v0": _make_crossing(s, n) for s, n in _CROSSINGS},
    **{f"LavaGapS{s}-v0": Task(Family.LAVA_GAP, s, s, 4 * s**2) for s in (5, 6, 7)},
    "DistShift1-v0": Task(Family.DIST_SHIFT, 9, 7, 252, see_through_walls=True, lava_row=2),
    "DistShift2-v0": Task(Family.DIST_SHIFT, 9, 7, 252, see_through_walls=True, lava_row=5),
    "MultiRoom-N2-S4-v0": _make_multi_room(2, 4),
    "MultiRoom-N4-S5-v0": _make_multi_room(6, 5),  # it also has six rooms in `minigrid`
    "MultiRoom-N4-S5-v1": _make_multi_room(4, 5),
    "MultiRoom-N6-v0": _make_multi_room(6, 10),
    "Unlock-v0": _make_unlock(Family.UNLOCK),
    "UnlockPickup-v0": _make_unlock(Family.UNLOCK_PICKUP),
    "BlockedUnlockPickup-v0": _make_unlock(Family.UNLOCK_PICKUP, is_blocked=True),
    **{f"KeyCorridorS{s}R{r}-v0": _make_key_corridor(s, r) for s, r in _CORRIDORS},
}
TASKS = {f"MiniGrid-{name}": task for name, task in _TASKS_BY_NAME.items()}
