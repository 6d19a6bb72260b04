"""The interface between an env's Numba functions and the launchers that run them."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from asyncrl.errors import OptionError
from asyncrl.spec import EnvSpec

type Record = Any
"""One element of a NumPy structured array, with attribute access in compiled code."""


@dataclass(frozen=True)
class Simulator:
    """An env defined by functions that operate on one state record, `env`.

    The functions and their callees must be `register_jitable`. To compile for a GPU, they must
    neither allocate memory nor return an array.

    Attributes:
        spec: Has one observation leaf and one discrete action.
        initial_state: [1] structured array with the env's settings. The launcher writes the seed
            to its uint64 `rng` field.
        assets: Read-only tables that all envs share.
        reset: `(env, assets)` starts an episode.
        step: `(env, assets, action)` returns the reward and the done flags.
        render: `(env, assets, observation, lane, lane_count)` writes the slice of `observation`
            that belongs to `lane`.
        gpu_lane_count: Number of GPU threads that render one observation. The CPU uses one lane.
        is_divergent: True if `step` is long and has many branches, so that warp divergence
            serializes the envs of a warp.
        draw_frame: Converts an observation to RGB for Gymnasium's `render`, if it is not RGB.
    """

    spec: EnvSpec
    initial_state: np.ndarray
    assets: np.ndarray
    reset: Callable[..., None]
    step: Callable[..., tuple[float, int]]
    render: Callable[..., None]
    gpu_lane_count: int = 1
    is_divergent: bool = False
    draw_frame: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def functions(self) -> tuple[Callable, Callable, Callable]:
        return self.reset, self.step, self.render


def validate_count(name: str, value: object) -> None:
    """Raise `OptionError` unless `value`, of the keyword `name`, is a positive int64."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 1 << 63:
        raise OptionError(f"{name} must be an integer from 1 to 2**63 - 1, not {value!r}")
