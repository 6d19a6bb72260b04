"""Builds the `Simulator` for a MiniGrid task."""

import numpy as np

from asyncrl.envs.kernels.simulator import Simulator, validate_count
from asyncrl.envs.minigrid.catalog import SPEC, TASKS
from asyncrl.envs.minigrid.cells import WALL, build_encoding_table
from asyncrl.envs.minigrid.dynamics import step
from asyncrl.envs.minigrid.layouts import reset
from asyncrl.envs.minigrid.observation import AGENT_COLUMN, AGENT_ROW, render_observation
from asyncrl.envs.minigrid.state import NORTH, STATE
from asyncrl.errors import make_unknown_name_error

_TILE_PIXELS = 32


def make_simulator(task: str, max_steps: int | None = None) -> Simulator:
    """Return the simulator for the Gymnasium id `task`.

    `max_steps` overrides the task's time limit. As in `minigrid`, it also scales the reward.
    """
    if str(task) not in TASKS:
        raise make_unknown_name_error("native MiniGrid task", str(task), TASKS)
    state = np.zeros(1, STATE)
    state["grid"] = WALL
    for name, value in TASKS[task]._asdict().items():
        state[name] = value
    if max_steps is not None:
        validate_count("max_steps", max_steps)
        state["max_steps"] = max_steps
    functions = reset, step, render_observation
    return Simulator(SPEC, state, build_encoding_table(), *functions, draw_frame=draw_view)


def draw_view(image: np.ndarray) -> np.ndarray:
    """Return the RGB frame of an observation's `image`, with the tiles of `minigrid`."""
    from minigrid.core.grid import Grid  # slow to import

    grid, is_visible = Grid.decode(image)
    return grid.render(_TILE_PIXELS, (AGENT_COLUMN, AGENT_ROW), NORTH, is_visible)
