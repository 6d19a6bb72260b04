"""The record dtype of one console's mutable state.

Kernels often mask a value that is already in range. The mask either converts a byte to a signed
integer, because Numba promotes mixed signed and unsigned operands to float, or removes the check
for a negative index.

A cycle is a CPU cycle, counted from the console's reset. A clock is a TIA color clock, counted from
the start of the frame's first scanline.
"""

import numpy as np

WIDTH, HEIGHT = 160, 210
RAM_SIZE = 128

# The TIA's graphics objects. All but the playfield are movable.
PLAYER0, PLAYER1, MISSILE0, MISSILE1, BALL, PLAYFIELD = range(6)
OBJECT_COUNT, MOVABLE_COUNT = 6, 5

GAME_VARIABLES = "score", "lives", "auxiliary", "game_over", "reward"  # in evaluation order
SCORE, LIVES, AUXILIARY, GAME_OVER, REWARD = range(len(GAME_VARIABLES))

_CPU_FIELDS = [
    ("cycle", "i8"),
    ("instruction_budget", "i4"),  # instructions that may still execute in this frame
    ("pc", "i4"),
    ("code_offset", "i4"),  # `pc + code_offset` indexes `tables.decoded_rom`
    ("a", "i4"),
    ("x", "i4"),
    ("y", "i4"),
    ("sp", "i4"),
    ("nz_result", "i4"),  # Z is set if the low byte is 0, and N if bit 7 or bit 8 is set
    ("carry", "i4"),  # 0 or 1
    ("overflow", "i4"),  # V is bit 7
    ("mode_flags", "i4"),  # D and I, at their bit positions in the status register
]
_CONSOLE_FIELDS = [
    ("cpu", np.dtype(_CPU_FIELDS, align=True)),
    ("page_offsets", "u2", 16),  # the ROM offset mapped to each 1 KB page of the address space
    # RIOT and controllers
    ("ram", "u1", RAM_SIZE),
    ("port_directions", "u1", 2),  # SWACNT and SWBCNT
    ("timer_start_cycle", "i8"),  # of the last timer write
    ("timer_start_value", "i8"),
    ("timer_shift", "i8"),  # log2 of the timer interval in cycles
    ("timer_read_delay", "i8"),  # cycles from the timer's expiry to the next read, or 0
    ("inputs", "i8"),  # the input bits of `games.py` that are pressed
    ("paddle_resistance", "i8"),
    ("charge_start_cycle", "i8"),  # when the paddle capacitors were last released from ground
    # TIA
    ("registers", "u1", 64),  # the last value written to each
    ("delayed_graphics", "u1", MOVABLE_COUNT),  # displayed while vertical delay is enabled
    ("positions", "u1", MOVABLE_COUNT),
    ("skips_first_copy", "u1", 2),  # set from a player's position reset until the next scanline
    ("is_playfield_reflected", "u1"),  # on the current scanline
    ("has_deferred_updates", "?"),  # the two fields above may change on the next scanline
    ("is_frame_complete", "?"),
    ("visible_objects", "u1"),  # one bit per object whose mask is nonzero
    ("masks", "i8", (OBJECT_COUNT, 3)),  # one bit per scanline pixel that the object covers
    ("colors", "u1", 4),  # the pixel values of COLUP0, COLUP1, COLUPF and COLUBK
    ("collisions", "i8"),  # two latch bits per collision register
    ("frame_start_cycle", "i8"),
    ("vsync_start_cycle", "i8"),
    ("last_hmove_cycle", "i8"),
    ("beam_clock", "i8"),  # rendering and collision detection are complete up to this clock
    ("hmove_blank_line", "i8"),  # the scanline whose first 8 pixels HMOVE blanks
    ("is_rendering", "?"),  # false during a frame that no observation uses
    ("front_index", "u1"),  # of the newer frame buffer
    # Game
    ("variables", "i4", (2, len(GAME_VARIABLES))),  # of the current and the previous frame
    ("operand_stack", "i4", 8),  # scratch space for `ram_rules.evaluate_rules`
    ("reset_count", "i4"),
    ("episode_frame_count", "i4"),
    ("last_action_inputs", "i8"),  # repeated by a sticky action
    # One byte per pixel. Double-buffered as in ALE, so a short frame keeps pixels 2 frames old.
    ("frame_buffers", "i8", (2, HEIGHT, WIDTH // 8)),
]
CONSOLE_DTYPE = np.dtype(_CONSOLE_FIELDS, align=True)
