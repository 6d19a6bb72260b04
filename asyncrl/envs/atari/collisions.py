"""The TIA's 15 collision latches."""

import numpy as np

from asyncrl.envs.atari import state
from asyncrl.envs.atari.bitmasks import Mask, and_masks, is_nonzero, load_mask
from asyncrl.envs.atari.state import BALL, MISSILE0, MISSILE1, PLAYER0, PLAYER1, PLAYFIELD
from asyncrl.envs.kernels.intrinsics import count_trailing_zeros
from asyncrl.envs.kernels.jit import jit_inline
from asyncrl.envs.kernels.simulator import Record

# The object pairs that set bit 6 and bit 7 of each register. (BALL, BALL) marks an unused bit.
_LATCHES = (
    (MISSILE0, PLAYER0), (MISSILE0, PLAYER1),  # CXM0P
    (MISSILE1, PLAYER1), (MISSILE1, PLAYER0),  # CXM1P
    (PLAYER0, BALL), (PLAYER0, PLAYFIELD),  # CXP0FB
    (PLAYER1, BALL), (PLAYER1, PLAYFIELD),  # CXP1FB
    (MISSILE0, BALL), (MISSILE0, PLAYFIELD),  # CXM0FB
    (MISSILE1, BALL), (MISSILE1, PLAYFIELD),  # CXM1FB
    (BALL, BALL), (BALL, PLAYFIELD),  # CXBLPF
    (MISSILE0, MISSILE1), (PLAYER0, PLAYER1),  # CXPPMM
)  # fmt: skip

TABLE_FIELDS = [
    ("latch_objects", "u1", (len(_LATCHES), 2)),
    ("possible_latches", "u2", 1 << state.OBJECT_COUNT),  # indexed by `console.visible_objects`
]


def fill_tables(tables: Record) -> None:
    tables.latch_objects[:] = _LATCHES
    visible_objects = np.arange(len(tables.possible_latches))
    for latch, (a, b) in enumerate(_LATCHES):
        is_possible = (a != b) & visible_objects >> a & visible_objects >> b
        tables.possible_latches[is_possible == 1] |= 1 << latch


@jit_inline
def get_pending_latches(console: Record, tables: Record) -> int:
    """Return the bits of the latches that are clear and whose two objects are both visible."""
    return tables.possible_latches[console.visible_objects] & ~console.collisions


@jit_inline
def update_latches(console: Record, tables: Record, span: Mask) -> None:
    """Set the latch of each object pair that overlaps within the pixels of `span`."""
    latches = get_pending_latches(console, tables)
    while latches:
        latch = count_trailing_zeros(latches) & 15
        latches &= latches - 1
        a, b = tables.latch_objects[latch, 0], tables.latch_objects[latch, 1]
        overlap = and_masks(load_mask(console.masks[a]), load_mask(console.masks[b]))
        console.collisions |= is_nonzero(and_masks(overlap, span)) << latch
