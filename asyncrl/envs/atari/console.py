"""Runs the console frame by frame, and reproduces how ALE loads and starts a game."""

import numpy as np

from asyncrl.envs.atari import cartridge, controllers, cpu, ram_rules, riot, scanline, tia
from asyncrl.envs.atari.games import RESET, Game, parse_inputs
from asyncrl.envs.atari.state import RAM_SIZE
from asyncrl.envs.kernels.intrinsics import disable_inlining
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.simulator import Record

_MAX_FRAME_INSTRUCTIONS = 25_000  # ALE returns after this many, even if the frame is incomplete
_RENDERED_START_FRAME_COUNT = 16  # while a game starts, pixels can persist for this many frames
_IDLE_FRAME_COUNT = 60
_PROLOGUE_INPUTS = [0] * _IDLE_FRAME_COUNT + [RESET] * 4
_PROLOGUE_FRAME_COUNT = len(_PROLOGUE_INPUTS)
_ALE_SEED = 4_753_849  # of the generator from which ALE samples power-on RAM and timer values
_RANDOM_WORDS = np.random.RandomState(_ALE_SEED).randint(2**32, size=RAM_SIZE + 4096, dtype="u4")
POWER_ON_RAM = _RANDOM_WORDS[:RAM_SIZE] & 0xFF

TABLE_FIELDS = [
    ("paddle", "i8"),
    ("joystick", "i8"),
    ("timer_values", "u1", len(_RANDOM_WORDS) - RAM_SIZE),  # indexed by `console.reset_count`
    ("start_inputs", "u1", 512),  # the input bits on each frame of the start sequence
    ("start_frame_count", "i8"),
    ("initial_frame_number", "i8"),
]


def fill_tables(tables: Record, game: Game) -> None:
    tables.timer_values[:] = 25 + _RANDOM_WORDS[RAM_SIZE:] % 75
    inputs = _PROLOGUE_INPUTS + parse_inputs(game.start_sequence)
    tables.start_inputs[: len(inputs)] = inputs
    tables.start_frame_count, tables.initial_frame_number = len(inputs), game.initial_frame_number
    tables.paddle, tables.joystick = game.paddle, game.joystick


@jit_function
def run_frame(console: Record, tables: Record, inputs: int, is_rendering: bool) -> None:
    """Emulate one frame with the input bits `inputs`. Write pixels only if `is_rendering`."""
    disable_inlining()  # a single copy compiles faster and uses fewer GPU registers
    controllers.apply_inputs(console, inputs)
    console.is_rendering = is_rendering
    if console.is_frame_complete:
        tia.start_frame(console, tables, console.cpu.cycle)
    cpu.run_instructions(console, tables, _MAX_FRAME_INSTRUCTIONS)
    if console.is_frame_complete:
        scanline.advance_beam(console, tables, scanline.get_clock(console, console.cpu.cycle))
    ram_rules.evaluate_rules(console, tables)


@jit_function
def load_game(console: Record, tables: Record) -> None:
    """Reproduce the resets of ale-py's `loadROM`, which runs frames to detect NTSC or PAL."""
    _reset_chips(console, tables)
    for _ in range(_IDLE_FRAME_COUNT):
        run_frame(console, tables, 0, False)
    console.reset_count += 2
    start_game(console, tables)


@jit_function
def start_game(console: Record, tables: Record) -> None:
    """Reset the console and run the game's start sequence."""
    _reset_chips(console, tables)
    for frame in range(tables.start_frame_count):
        if frame == _PROLOGUE_FRAME_COUNT:
            ram_rules.reset_variables(console, tables)
        is_rendering = frame >= tables.start_frame_count - _RENDERED_START_FRAME_COUNT
        run_frame(console, tables, tables.start_inputs[frame] & 0xFF, is_rendering)
    console.episode_frame_count, console.last_action_inputs = tables.initial_frame_number, 0


@jit_function
def _reset_chips(console: Record, tables: Record) -> None:
    """Reset every chip. RAM is preserved, so some games carry state across episodes."""
    riot.reset_state(console, tables.timer_values[console.reset_count % len(tables.timer_values)])
    console.reset_count += 1
    controllers.reset_paddle(console)
    tia.reset_state(console)
    cartridge.reset_banks(console, tables)
    cpu.reset_state(console, tables)
