"""Runs games with random actions on the emulator and on ale-py, and compares every frame.

    python benchmarks/compare_atari.py    # all 57: 10,000 frames on each of three seeds
    python benchmarks/compare_atari.py pong --frames 500

A game passes if RAM, reward, lives and game over are always identical, and 99.9% of pixels are.
Otherwise the first frame and byte that differ are printed, and the exit status is 1.
"""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import ale_py
import gymnasium
import numpy as np
from harness import report_target, run_benchmark

from asyncrl.envs.atari.games import GAMES, get_env_id
from asyncrl.envs.atari.state import HEIGHT, WIDTH
from asyncrl.errors import OptionError, make_unknown_name_error

NAMESPACES = ("asyncrl", "ALE")  # of the emulator's and the reference's Gymnasium ids
MAX_PIXEL_MISMATCH_FRACTION = 0.001
MEAN_ACTION_REPEAT = 8  # in frames; many games ignore a joystick that moves on every frame

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


@dataclass
class Comparison:
    frame_count: int = 0
    episode_count: int = 0  # of complete episodes
    reward_count: int = 0  # of frames with a nonzero reward
    pixel_mismatch_count: int = 0
    start_states: set[bytes] = field(default_factory=set)  # the RAM after each reset
    difference: str = ""  # the first one, excluding pixels


def validate_games(games: tuple[str, ...]) -> None:
    for game in set(games) - GAMES.keys():
        raise make_unknown_name_error("game", game, GAMES)


def compare_game(game: str, frame_count: int, seed_count: int) -> Comparison:
    result = Comparison()
    options: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0}
    env_ids = [f"{namespace}/{get_env_id(game)}" for namespace in NAMESPACES]
    emulator, reference = (gymnasium.make(env_id, **options).unwrapped for env_id in env_ids)
    with closing(emulator), closing(reference):
        for seed in range(seed_count):
            if difference := compare_frames(emulator, reference, frame_count, seed, result):
                result.difference = f"seed {seed}, {difference}"
                break
    return result


def compare_frames(
    emulator: Any, reference: Any, frame_count: int, seed: int, result: Comparison
) -> str:
    """Update the counts in `result`, and return the first difference.

    A reset counts as a frame. One is added at the end, because some games keep RAM across it.
    """
    rng, action, is_done = np.random.default_rng(seed), 0, True
    for frame in range(frame_count + 1):
        if rng.integers(MEAN_ACTION_REPEAT) == 0:
            action = int(rng.integers(reference.action_space.n))
        is_reset = is_done or frame == frame_count
        (screen, actual), (expected_screen, expected) = (
            reset_env(env, None if frame else seed) if is_reset else step_env(env, action)
            for env in (emulator, reference)
        )
        if is_reset:
            result.start_states.add(expected["RAM"].tobytes())
        is_done = expected["game over"]
        result.frame_count += 1
        result.episode_count += is_done
        result.reward_count += expected["reward"] != 0
        if not np.array_equal(screen, expected_screen):
            result.pixel_mismatch_count += int((screen != expected_screen).any(-1).sum())
        if difference := find_first_difference(actual, expected):
            return f"frame {frame}: {difference}"
    return ""


def find_first_difference(actual: dict[str, Any], expected: dict[str, Any]) -> str:
    for index in np.flatnonzero(actual["RAM"] != expected["RAM"]):
        byte, expected_byte = actual["RAM"][index], expected["RAM"][index]
        return f"RAM byte {0x80 + index:#x} is {byte:#04x}, and {expected_byte:#04x} in ale-py"
    for name in sorted(actual.keys() - {"RAM"}):
        if actual[name] != expected[name]:
            return f"{name} is {actual[name]}, and {expected[name]} in ale-py"
    return ""


def reset_env(env: Any, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
    screen, info = env.reset(seed=seed)
    return screen, info | {"RAM": env.ale.getRAM(), "reward": 0, "game over": False}


def step_env(env: Any, action: int) -> tuple[np.ndarray, dict[str, Any]]:
    screen, reward, terminated, _, info = env.step(action)
    return screen, info | {"RAM": env.ale.getRAM(), "reward": reward, "game over": terminated}


def main(games: tuple[str, ...] = tuple(GAMES), /, frames: int = 10_000, seeds: int = 3) -> bool:
    validate_games(games)
    if min(frames, seeds) < 1:
        raise OptionError("--frames and --seeds must be at least 1")
    print(f"{'game':18}{'episodes':>9}{'starts':>8}{'rewards':>9}{'pixel errors':>14}  result")
    pass_count = 0
    for game in games:
        result = compare_game(game, frames, seeds)
        error, pixel_count = result.difference, result.frame_count * HEIGHT * WIDTH
        if not error and result.pixel_mismatch_count > MAX_PIXEL_MISMATCH_FRACTION * pixel_count:
            error = "too many pixels differ"
        pass_count += not error
        counts = f"{result.episode_count:9}{len(result.start_states):8}{result.reward_count:9}"
        print(f"{game:18}{counts}{result.pixel_mismatch_count:14}  {error or 'pass'}", flush=True)
    return report_target(pass_count == len(games), "games", f"{pass_count} of {len(games)} pass")


if __name__ == "__main__":
    run_benchmark(main, __doc__)
