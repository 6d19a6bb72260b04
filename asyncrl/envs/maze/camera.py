"""The camera's projection. Lengths are in cells, and walls are one cell high."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze.grid import CELL_SIZE

WIDTH, HEIGHT = 96, 72
HORIZON = HEIGHT // 2  # number of rows on each side of the horizon

FOCAL_LENGTH = np.float32(WIDTH / 2)  # in pixels: a horizontal field of view of 90 degrees
EYE_HEIGHT = np.float32(0.5)  # so walls are symmetric about the horizon

# Numba promotes float32 to float64 in arithmetic with a Python number, which halves SIMD speed.
HALF, ONE = np.float32(0.5), np.float32(1)

# Per screen column: the ray's rightward displacement per unit of depth.
RAY_SLOPES = ((np.arange(WIDTH) + 0.5 - WIDTH / 2) / FOCAL_LENGTH).astype(np.float32)


@register_jitable
def to_cell_units(length: int) -> np.float32:
    """Convert a fixed-point `length` to cells."""
    return np.float32(length) * np.float32(1 / CELL_SIZE)


@register_jitable
def get_view_direction(env: Record, tables: Record) -> tuple[np.float32, np.float32]:
    """Return the unit vector of `env.heading`."""
    return to_cell_units(tables.cos[env.heading]), to_cell_units(tables.sin[env.heading])
