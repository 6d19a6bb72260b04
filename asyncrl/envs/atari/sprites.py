"""Computes the pixel masks of the players, missiles, ball and playfield from the TIA registers.

A player's copies are a multiple of 16 pixels apart, and a scanline is a multiple of 32 pixels wide.
So a player's mask is its graphics tiled across the scanline, ANDed with one window per copy.
"""

import numpy as np

from asyncrl.envs.atari import registers as reg
from asyncrl.envs.atari.bitmasks import Mask, and_masks, is_nonzero, load_mask, or_masks, pack_masks
from asyncrl.envs.atari.state import BALL, MISSILE0, WIDTH
from asyncrl.envs.kernels.jit import jit_inline
from asyncrl.envs.kernels.simulator import Record

# Indexed by NUSIZ's low 3 bits: the pixel offset of each copy, and the pixels per graphics bit.
COPY_OFFSETS = (0,), (0, 16), (0, 32), (0, 16, 32), (0, 64), (0,), (0, 32, 64), (0,)
PLAYER_SCALES = 1, 1, 1, 1, 1, 2, 1, 4

TABLE_FIELDS = [
    ("player_patterns", "u4", (8, 2, 256)),  # [NUSIZ, REFP, GRP]: 32 pixels at position 0
    ("player_windows", "i8", (8, 2, WIDTH, 3)),  # [NUSIZ, skips_first_copy, position]
    ("missile_masks", "i8", (8, 4, WIDTH, 3)),  # [NUSIZ, log2 width, position]; also for the ball
    ("playfield_masks", "i8", (2, 3, 256, 3)),  # [is_reflected, PF register, value]
]


def fill_tables(tables: Record) -> None:
    bits = np.arange(256)[:, None] >> np.arange(8) & 1  # [value, bit]
    for nusiz, (offsets, scale) in enumerate(zip(COPY_OFFSETS, PLAYER_SCALES, strict=True)):
        delay = int(scale > 1)  # scaled players start one pixel late
        bit_indices = (np.arange(32) - delay) // scale % 8
        for is_reflected, order in enumerate((7 - bit_indices, bit_indices)):
            tables.player_patterns[nusiz, is_reflected] = bits[:, order] @ (1 << np.arange(32))
        for skips_first_copy in range(2):
            starts = [offset + delay for offset in offsets[skips_first_copy:]]
            tables.player_windows[nusiz, skips_first_copy] = _build_span_masks(starts, 8 * scale)
        for log_width in range(4):
            tables.missile_masks[nusiz, log_width] = _build_span_masks([*offsets], 1 << log_width)
    # The PF register and bit of each 4-pixel group in the left half of the scanline.
    group_registers = np.repeat([0, 1, 2], [4, 8, 8])
    group_bits = np.r_[4:8, 7:-1:-1, 0:8]
    for register in range(3):
        left = np.repeat(bits[:, group_bits] & (group_registers == register), 4, axis=1)
        for is_reflected, right in enumerate((left, left[:, ::-1])):
            tables.playfield_masks[is_reflected, register] = pack_masks(np.hstack([left, right]))


def _build_span_masks(starts: list[int], width: int) -> np.ndarray:
    """Return [WIDTH, 3] masks, one per position, with `width` pixels at each offset in `starts`."""
    distances = (np.arange(WIDTH) - np.arange(WIDTH)[:, None]) % WIDTH
    return pack_masks(np.isin(distances, [start + x for start in starts for x in range(width)]))


@jit_inline
def get_player_mask(console: Record, tables: Record, player: int) -> Mask:
    registers, position = console.registers, console.positions[player]
    nusiz = registers[reg.NUSIZ0 + player] & 7
    is_delayed = registers[reg.VDELP0 + player] & 1
    graphics = console.delayed_graphics[player] if is_delayed else registers[reg.GRP0 + player]
    pattern = tables.player_patterns[nusiz, registers[reg.REFP0 + player] >> 3 & 1, graphics]
    shifted = pattern << (position & 31)
    tiled = ((shifted | shifted >> 32) & 0xFFFF_FFFF) * 0x1_0000_0001
    windows = load_mask(tables.player_windows[nusiz, console.skips_first_copy[player], position])
    return and_masks(windows, (tiled, tiled, tiled))


@jit_inline
def get_missile_mask(console: Record, tables: Record, player: int) -> Mask:
    registers = console.registers
    if not registers[reg.ENAM0 + player] & ~registers[reg.RESMP0 + player] & reg.ENABLE:
        return 0, 0, 0
    nusiz, position = registers[reg.NUSIZ0 + player], console.positions[MISSILE0 + player]
    return load_mask(tables.missile_masks[nusiz & 7, nusiz >> 4 & 3, position])


@jit_inline
def get_ball_mask(console: Record, tables: Record) -> Mask:
    registers = console.registers
    enabl = console.delayed_graphics[BALL] if registers[reg.VDELBL] & 1 else registers[reg.ENABL]
    if not enabl & reg.ENABLE:
        return 0, 0, 0
    log_width = registers[reg.CTRLPF] >> 4 & 3
    return load_mask(tables.missile_masks[0, log_width, console.positions[BALL]])


@jit_inline
def get_playfield_mask(console: Record, tables: Record) -> Mask:
    registers, masks = console.registers, tables.playfield_masks[console.is_playfield_reflected]
    pf0, pf1 = load_mask(masks[0, registers[reg.PF0]]), load_mask(masks[1, registers[reg.PF1]])
    return or_masks(or_masks(pf0, pf1), load_mask(masks[2, registers[reg.PF2]]))


@jit_inline
def store_mask(console: Record, object_id: int, mask: Mask) -> None:
    console.masks[object_id, 0], console.masks[object_id, 1], console.masks[object_id, 2] = mask
    other_objects = console.visible_objects & ~(1 << object_id)
    console.visible_objects = other_objects | is_nonzero(mask) << object_id
