"""Horizontal positioning of the movable objects by HMOVE and the position reset strobes."""

import numpy as np

from asyncrl.envs.atari.registers import CLOCKS_PER_CYCLE, HBLANK_CLOCKS, LINE_CYCLES
from asyncrl.envs.atari.sprites import COPY_OFFSETS, PLAYER_SCALES
from asyncrl.envs.atari.state import BALL, MISSILE0, MISSILE1, PLAYER1, WIDTH
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.simulator import Record

LAST_BLANK_CYCLE = 20  # an HMOVE from a scanline's last cycle through this one extends HBLANK
BETWEEN_COPIES, STARTING_COPY, DRAWING_COPY = range(3)
_START_DELAY_PIXELS = 4

# A reset strobe during HMOVE's pulses gives a different position. ALE handles these cases of
# (object, cycles since HMOVE, clock in the scanline, position).
_RESETS_DURING_HMOVE = (
    (MISSILE0, 20, 69, 8),
    (MISSILE1, 3, 18, 3),
    (BALL, 3, 18, 3),
    (BALL, 6, 27, 5),
    (BALL, 7, 30, 6),
    (BALL, 18, 60, 10),
    (BALL, 18, 69, 10),
)

TABLE_FIELDS = [
    ("hmove_offsets", "i1", (LINE_CYCLES, 16)),  # [cycle in the scanline, HMxx]: pixels rightward
    ("copy_phases", "u1", (8, WIDTH)),  # [NUSIZ, distance from the player's position]
]


def fill_tables(tables: Record) -> None:
    tables.hmove_offsets[:] = [_compute_hmove_offsets(cycle) for cycle in range(LINE_CYCLES)]
    for phases, offsets, scale in zip(tables.copy_phases, COPY_OFFSETS, PLAYER_SCALES, strict=True):
        for offset in offsets:
            phases[offset:][:_START_DELAY_PIXELS] = STARTING_COPY
            phases[offset + _START_DELAY_PIXELS :][: 8 * scale] = DRAWING_COPY


def _compute_hmove_offsets(line_cycle: int) -> np.ndarray:
    """Return the [16] offsets, one per motion register value, of an HMOVE at `line_cycle`.

    HMOVE sends up to 15 pulses, 4 clocks apart. Each pulse during HBLANK moves an object one pixel
    left, and an extended HBLANK moves every object 8 pixels right.
    """
    pulse_counts = np.arange(16) ^ 8
    if line_cycle == LINE_CYCLES - 1:
        return 8 - pulse_counts
    if line_cycle <= LAST_BLANK_CYCLE:
        max_pulse_count = (HBLANK_CLOCKS + 2 - CLOCKS_PER_CYCLE * line_cycle) // 4
        return 8 - np.minimum(pulse_counts, max_pulse_count)
    early_pulse_count = CLOCKS_PER_CYCLE * (LINE_CYCLES - 2 - line_cycle) // 4
    return -np.maximum(pulse_counts - early_pulse_count, 0)


@jit_function
def wrap_position(position: int) -> int:
    return position + WIDTH if position < 0 else position - WIDTH if position >= WIDTH else position


@jit_function
def get_reset_position(object_id: int, line_clock: int, cycles_since_hmove: int) -> int:
    """Return the position of `object_id` after a reset strobe at clock `line_clock` of a line."""
    for case in _RESETS_DURING_HMOVE:
        if case[0] == object_id and case[1] == cycles_since_hmove and case[2] == line_clock:
            return case[3]
    x = line_clock - HBLANK_CLOCKS if line_clock >= HBLANK_CLOCKS else -2
    return wrap_position(x + _START_DELAY_PIXELS + (object_id <= PLAYER1))
