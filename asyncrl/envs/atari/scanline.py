"""Lazy scanline rendering: the beam lags behind the CPU until its output is about to change."""

import numpy as np

from asyncrl.envs.atari import registers as reg
from asyncrl.envs.atari import sprites, state
from asyncrl.envs.atari.bitmasks import Mask, and_masks, load_mask, or_masks, pack_masks, xor_masks
from asyncrl.envs.atari.collisions import get_pending_latches, update_latches
from asyncrl.envs.atari.games import Game
from asyncrl.envs.atari.pixel_ops import fill_pixels
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

_BLACK = 0
_HMOVE_BLANK_MASK = 0xFF, 0, 0
_LEFT_HALF_MASK = -1, (1 << state.WIDTH // 2 - 64) - 1, 0

TABLE_FIELDS = [
    ("prefix_masks", "i8", (reg.LINE_CLOCKS + 1, 3)),  # the pixels before each clock of a scanline
    ("first_scanline", "i8"),  # ALE renders and detects collisions only from this scanline on
    ("hmove_blanks", "?"),
]


def fill_tables(tables: Record, game: Game) -> None:
    pixel_clocks = reg.HBLANK_CLOCKS + np.arange(state.WIDTH)
    tables.prefix_masks[:] = pack_masks(pixel_clocks < np.arange(reg.LINE_CLOCKS + 1)[:, None])
    tables.first_scanline, tables.hmove_blanks = game.first_scanline, game.hmove_blanks


@jit_inline
def get_clock(console: Record, cycle: int) -> int:
    """Convert the CPU cycle `cycle` to color clocks since the start of the frame.

    The result is masked to 31 bits, which lets the compiler use a cheaper division on it.
    """
    return (cycle - console.frame_start_cycle) * reg.CLOCKS_PER_CYCLE & 0x7FFF_FFFF


@jit_inline
def advance_beam(console: Record, tables: Record, clock: int) -> None:
    """Render pixels and detect collisions from `console.beam_clock` up to `clock`."""
    clock = min(clock, (tables.first_scanline + state.HEIGHT) * reg.LINE_CLOCKS)
    if clock <= console.beam_clock:
        return
    if console.is_rendering or console.has_deferred_updates or get_pending_latches(console, tables):
        _process_scanlines(console, tables, clock)
    console.beam_clock = clock


@jit_function
def _process_scanlines(console: Record, tables: Record, clock: int) -> None:
    line, start = divmod(console.beam_clock & 0x7FFF_FFFF, reg.LINE_CLOCKS)
    while line * reg.LINE_CLOCKS < clock:
        if console.has_deferred_updates and start == 0 and line > tables.first_scanline:
            _apply_deferred_updates(console, tables)
        end = min(clock - line * reg.LINE_CLOCKS, reg.LINE_CLOCKS)
        if end > reg.HBLANK_CLOCKS:
            prefixes = tables.prefix_masks
            span = xor_masks(load_mask(prefixes[start]), load_mask(prefixes[end]))
            if not console.registers[reg.VBLANK] & reg.ENABLE:
                update_latches(console, tables, span)
            if console.is_rendering:
                _render_span(console, tables, line, span)
        line, start = line + 1, 0


@jit_inline
def _render_span(console: Record, tables: Record, line: int, span: Mask) -> None:
    """Render the pixels of `span` on scanline `line`, one color layer at a time, back to front."""
    pixels = console.frame_buffers[console.front_index, line - tables.first_scanline & 0xFF]
    if console.registers[reg.VBLANK] & reg.ENABLE:
        fill_pixels(pixels, span, _BLACK)
        return
    masks, ctrlpf = console.masks, console.registers[reg.CTRLPF]
    p0_layer = or_masks(load_mask(masks[state.PLAYER0]), load_mask(masks[state.MISSILE0]))
    p1_layer = or_masks(load_mask(masks[state.PLAYER1]), load_mask(masks[state.MISSILE1]))
    playfield = load_mask(masks[state.PLAYFIELD])
    pf_layer = or_masks(playfield, load_mask(masks[state.BALL]))
    if ctrlpf & reg.PLAYFIELD_PRIORITY:
        p0_layer = xor_masks(p0_layer, and_masks(p0_layer, pf_layer))
        p1_layer = xor_masks(p1_layer, and_masks(p1_layer, pf_layer))
    elif ctrlpf & reg.SCORE_MODE:
        p0_layer = or_masks(p0_layer, and_masks(playfield, _LEFT_HALF_MASK))
        p1_layer = or_masks(p1_layer, playfield)
    colors, is_blanked = console.colors, line == console.hmove_blank_line
    p0_color, p1_color, pf_color, background_color = colors[0], colors[1], colors[2], colors[3]
    fill_pixels(pixels, span, background_color)
    fill_pixels(pixels, and_masks(pf_layer, span), pf_color)
    fill_pixels(pixels, and_masks(p1_layer, span), p1_color)
    fill_pixels(pixels, and_masks(p0_layer, span), p0_color)
    fill_pixels(pixels, and_masks(_HMOVE_BLANK_MASK, span) if is_blanked else (0, 0, 0), _BLACK)


@jit_function
def _apply_deferred_updates(console: Record, tables: Record) -> None:
    """Apply the changes that take effect at the start of a scanline."""
    console.has_deferred_updates = False
    console.is_playfield_reflected = console.registers[reg.CTRLPF] & reg.REFLECT
    sprites.store_mask(console, state.PLAYFIELD, sprites.get_playfield_mask(console, tables))
    for player in range(2):
        console.skips_first_copy[player] = False
        sprites.store_mask(console, player, sprites.get_player_mask(console, tables, player))
