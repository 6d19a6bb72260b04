import pytest

from asyncrl.envs.minigrid.catalog import TASKS

# One task of each family. The other tasks are marked slow.
REPRESENTATIVE_TASKS = {
    "MiniGrid-Empty-Random-5x5-v0",
    "MiniGrid-DoorKey-6x6-v0",
    "MiniGrid-RedBlueDoors-6x6-v0",
    "MiniGrid-MemoryS13Random-v0",
    "MiniGrid-FourRooms-v0",
    "MiniGrid-LavaCrossingS9N2-v0",
    "MiniGrid-LavaGapS6-v0",
    "MiniGrid-DistShift2-v0",
    "MiniGrid-MultiRoom-N4-S5-v1",
    "MiniGrid-Unlock-v0",
    "MiniGrid-BlockedUnlockPickup-v0",
    "MiniGrid-KeyCorridorS3R3-v0",
}


@pytest.fixture(
    params=[
        task if task in REPRESENTATIVE_TASKS else pytest.param(task, marks=pytest.mark.slow)
        for task in TASKS
    ]
)
def task(request):
    """The Gymnasium id of each native task."""
    return request.param
