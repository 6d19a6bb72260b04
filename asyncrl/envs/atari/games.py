"""Loads the per-game settings from `games.toml`."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

_INPUT_NAMES = "UP", "DOWN", "LEFT", "RIGHT", "FIRE", "RESET", "SELECT"
UP, DOWN, LEFT, RIGHT, FIRE, RESET, SELECT = (1 << bit for bit in range(len(_INPUT_NAMES)))
_ALL_ACTIONS = (
    "NOOP FIRE UP RIGHT LEFT DOWN UPRIGHT UPLEFT DOWNRIGHT DOWNLEFT UPFIRE RIGHTFIRE LEFTFIRE "
    "DOWNFIRE UPRIGHTFIRE UPLEFTFIRE DOWNRIGHTFIRE DOWNLEFTFIRE"
)
NO_PADDLE = -1
_REPETITION = re.compile(r"(?:\(([^)]*)\)|(\w+))\*(\d+)")  # ACTION*COUNT or (ACTION ...)*COUNT


@dataclass(frozen=True)
class Game:
    """One entry of `games.toml`, whose header documents the fields."""

    score: str
    game_over: str
    lives: str = "0"
    auxiliary: str = "0"
    reward: str = "score - old_score"
    initial_lives: int = 0
    actions: str = _ALL_ACTIONS
    legal_actions: str = _ALL_ACTIONS
    start_sequence: str = "RESET*4"
    initial_frame_number: int = 0
    cartridge: str | None = None
    joystick: int = 0
    paddle: int = NO_PADDLE
    first_scanline: int = 34
    hmove_blanks: bool = True


def parse_inputs(actions: str) -> list[int]:
    """Return the input bits of each action name in `actions`, after expanding `*COUNT` suffixes."""
    while "*" in actions:
        actions = _REPETITION.sub(lambda match: f"{match[1] or match[2]} " * int(match[3]), actions)
    return [
        sum(1 << bit for bit, name in enumerate(_INPUT_NAMES) if name in action)
        for action in actions.split()
    ]


def get_env_id(game: str) -> str:
    """Return the Gymnasium id, without the namespace, for the ROM name `game`."""
    return game.title().replace("_", "") + "-v5"


_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
GAMES = {name: Game(**entry) for name, entry in _ENTRIES.items()}
