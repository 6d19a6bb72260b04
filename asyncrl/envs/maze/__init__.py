"""`dmlab_like`: first-person mazes modeled on DeepMind Lab's explore levels."""

import numpy as np

from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.envs.maze.assets import build_assets
from asyncrl.envs.maze.camera import HEIGHT, WIDTH
from asyncrl.envs.maze.dynamics import Action, reset, step
from asyncrl.envs.maze.render import render_frame
from asyncrl.envs.maze.state import LEVELS, STATE
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.spec import EnvSpec, Leaf

SPEC = EnvSpec(
    observations={"obs": Leaf("image", (HEIGHT, WIDTH, 3), "uint8")},
    actions={"action": Leaf("categories", (), "int64", low=(0,), high=(len(Action) - 1,))},
    frames_per_step=4,
)


def make_simulator(level: str = "obstructed_goals_small") -> Simulator:
    """Return the simulator for `level`, a key of `LEVELS`."""
    if not isinstance(level, str):
        raise OptionError(f"level must be one of {', '.join(LEVELS)}, not {level!r}")
    if level not in LEVELS:
        raise make_unknown_name_error("level", level, LEVELS)
    state = np.zeros(1, STATE)
    for name, value in LEVELS[level]._asdict().items():
        state[name] = value
    return Simulator(SPEC, state, build_assets(), reset, step, render_frame, gpu_lane_count=WIDTH)
