"""The emulator's validated options. This module does not import Numba."""

from dataclasses import dataclass, fields
from enum import IntEnum
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl.envs import spaces
from asyncrl.envs.atari.games import GAMES
from asyncrl.envs.atari.state import HEIGHT, RAM_SIZE, WIDTH
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.spec import EnvSpec, Leaf

STACK = "stack"
RAW_SHAPES = {"ram": (RAM_SIZE,), "grayscale": (HEIGHT, WIDTH), "rgb": (HEIGHT, WIDTH, 3)}
MAX_EPISODE_FRAMES = 2**31 - 1
_INTEGER_RANGES = {
    "frameskip": (1, 1000),
    "max_num_frames_per_episode": (1, MAX_EPISODE_FRAMES),
    "img_height": (20, HEIGHT),
    "img_width": (20, WIDTH),
    "stack_num": (1, 16),
    "noop_max": (0, 1000),
}

Autoreset = IntEnum("Autoreset", "SAME_STEP NEXT_STEP DISABLED", start=0)  # Gymnasium's modes


@dataclass(frozen=True)
class Settings:
    # Keywords of both `ale_py.AtariEnv` and `ale_py.AtariVectorEnv`.
    game: str
    frameskip: int = 4
    repeat_action_probability: float = 0.0
    full_action_space: bool = False
    max_num_frames_per_episode: int = 108_000
    # Keywords of `ale_py.AtariVectorEnv`.
    img_height: int = 84
    img_width: int = 84
    grayscale: bool = True
    stack_num: int = 4
    maxpool: bool = True
    noop_max: int = 30
    use_fire_reset: bool = True
    episodic_life: bool = False
    life_loss_info: bool = False
    reward_clipping: bool = False
    # Emulator-specific options.
    obs_type: str = STACK  # or a key of RAW_SHAPES
    cached_resets: bool = False  # reset by copying a precomputed start state
    autoreset: Autoreset = Autoreset.SAME_STEP
    life_loss: bool = False  # report LIFE_LOST
    life_fire_steps: int = 0  # FIRE replaces this many actions at the start of each life
    channels_last: bool = False  # the layout of a grayscale stack
    is_single_env: bool = False  # always render, and count start frames toward the frame limit

    def __post_init__(self) -> None:
        if str(self.game) not in GAMES:
            raise make_unknown_name_error("emulated game", str(self.game), GAMES)
        if self.obs_type not in (STACK, *RAW_SHAPES):
            raise make_unknown_name_error("obs_type", str(self.obs_type), (STACK, *RAW_SHAPES))
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, Integral) and low <= int(value) <= high):
                raise OptionError(f"{name} must be an integer from {low} to {high}, not {value!r}")
        for name in (field.name for field in fields(self) if field.type is bool):
            if (value := getattr(self, name)) not in (True, False):
                raise OptionError(f"{name} must be true or false, not {value!r}")
        value = self.repeat_action_probability
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise OptionError(f"repeat_action_probability must be from 0 to 1, not {value!r}")

    @property
    def actions(self) -> list[str]:
        game = GAMES[self.game]
        return (game.legal_actions if self.full_action_space else game.actions).split()

    @property
    def spec(self) -> EnvSpec:
        stack_shape = self.stack_num, self.img_height, self.img_width
        shape = RAW_SHAPES.get(self.obs_type, stack_shape if self.grayscale else (*stack_shape, 3))
        if self.channels_last:
            leaf = spaces.make_box_leaf(Box(0, 255, shape, np.uint8))
        else:
            leaf = Leaf("numbers" if self.obs_type == "ram" else "image", shape, "uint8")
        actions = spaces.get_action_leaves(Discrete(len(self.actions)))
        return EnvSpec({"obs": leaf}, actions, self.frameskip, atari=self.obs_type == STACK)


_FIELD_NAMES = [field.name for field in fields(Settings)]
SINGLE_ENV_KEYWORDS = _FIELD_NAMES[: _FIELD_NAMES.index("img_height")]
VECTOR_ENV_KEYWORDS = _FIELD_NAMES[: _FIELD_NAMES.index("obs_type")]


def parse_settings(kwargs: dict[str, Any], valid_keys: list[str], **fixed: Any) -> Settings:
    """Combine the user's `kwargs`, limited to `valid_keys`, with the caller's `fixed` options."""
    for key in kwargs.keys() - set(valid_keys):
        raise make_unknown_name_error("emulator keyword", key, valid_keys)
    return Settings(**kwargs, **fixed)
