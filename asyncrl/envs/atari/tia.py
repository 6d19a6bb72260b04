"""Reads and writes of the TIA registers."""

import numpy as np

from asyncrl.envs.atari import controllers, motion, sprites, state
from asyncrl.envs.atari import registers as reg
from asyncrl.envs.atari.bitmasks import Mask, is_nonzero, load_mask, xor_masks
from asyncrl.envs.atari.scanline import advance_beam, get_clock
from asyncrl.envs.atari.state import BALL, MISSILE0, PLAYER0, PLAYER1, PLAYFIELD
from asyncrl.envs.kernels.intrinsics import likely
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

_NO_VSYNC, _NO_LINE = 1 << 60, -1  # sentinels for `vsync_start_cycle` and `hmove_blank_line`
_MAX_FRAME_CYCLES = 291 * reg.LINE_CYCLES  # then ALE ends a frame without VSYNC at the next write
_COPY_DELAY_CLOCKS = 11  # a player's copy is still drawn for this long after its position reset

# Clocks until a write takes effect. Playfield writes are also aligned to the next 4-pixel group.
_WRITE_DELAYS = dict.fromkeys([reg.NUSIZ0, reg.NUSIZ1, reg.RESM0, reg.RESM1], 8)
_WRITE_DELAYS |= dict.fromkeys([reg.VBLANK, reg.REFP0, reg.REFP1, reg.GRP0, reg.GRP1], 1)
_WRITE_DELAYS |= dict.fromkeys([reg.PF0, reg.PF1, reg.PF2], 2)
# A write to any other register is a no-op unless it changes the value.
_STROBES = [reg.VSYNC, reg.GRP0, reg.GRP1, reg.HMOVE, reg.HMCLR, reg.CXCLR]
_STROBES += range(reg.RESP0, reg.RESBL + 1)
_STROBES += reg.NUSIZ0, reg.NUSIZ1, reg.CTRLPF  # these apply deferred updates early
_STROBE_BITS = sum(1 << register for register in _STROBES)

TABLE_FIELDS = [("write_delays", "u1", 64), ("pixel_values", "u1", 128)]


def fill_tables(tables: Record, pixel_values: np.ndarray) -> None:
    """Fill `TABLE_FIELDS`. `pixel_values` is [128]: the frame buffer byte for each color."""
    tables.write_delays[list(_WRITE_DELAYS)] = list(_WRITE_DELAYS.values())
    tables.pixel_values[:] = pixel_values


@jit_function
def reset_state(console: Record) -> None:
    for register in range(len(console.registers)):
        console.registers[register] = 0
    for object_id in range(state.OBJECT_COUNT):
        sprites.store_mask(console, object_id, (0, 0, 0))
    for object_id in range(state.MOVABLE_COUNT):
        console.delayed_graphics[object_id] = console.positions[object_id] = 0
    for index in range(len(console.colors)):
        console.colors[index] = 0
    for y in range(state.HEIGHT):
        for word in range(state.WIDTH // 8):
            console.frame_buffers[0, y, word] = console.frame_buffers[1, y, word] = 0
    console.skips_first_copy[0] = console.skips_first_copy[1] = False
    console.is_playfield_reflected = console.has_deferred_updates = False
    console.collisions = console.last_hmove_cycle = console.beam_clock = 0
    console.vsync_start_cycle, console.hmove_blank_line = _NO_VSYNC, _NO_LINE
    console.is_frame_complete = True


@jit_function
def start_frame(console: Record, tables: Record, cycle: int) -> None:
    blank_end = console.hmove_blank_line * reg.LINE_CLOCKS + reg.HBLANK_CLOCKS + 8
    console.hmove_blank_line = tables.first_scanline if blank_end > console.beam_clock else _NO_LINE
    console.frame_start_cycle = cycle - cycle % reg.LINE_CYCLES
    console.beam_clock = tables.first_scanline * reg.LINE_CLOCKS
    console.is_frame_complete = False
    console.front_index ^= 1


@jit_function
def read_register(console: Record, tables: Record, address: int, cycle: int) -> int:
    """Return bits 6 and 7 of the register at `address`. The TIA does not drive the other bits."""
    register = address & 0x0F
    if register < reg.INPT0:
        advance_beam(console, tables, get_clock(console, cycle))
        return (console.collisions >> 2 * register & 3) << 6
    if register < reg.INPT4:
        is_grounded = console.registers[reg.VBLANK] & reg.GROUND_PADDLES != 0
        paddle = register - reg.INPT0
        return controllers.is_charged(console, tables, paddle, cycle, is_grounded) << 7
    if register <= reg.INPT5:
        return controllers.is_fire_released(console, tables, register - reg.INPT4) << 7
    return 0


@jit_inline
def write_register(cpu: Record, console: Record, tables: Record, address: int, value: int) -> None:
    register, frame_cycle = address & 0x3F, cpu.cycle - console.frame_start_cycle & 0x7FFF_FFFF
    if register == reg.WSYNC:
        cpu.cycle += reg.LINE_CYCLES - 1 - (frame_cycle + reg.LINE_CYCLES - 1) % reg.LINE_CYCLES
    elif (value ^ console.registers[register]) | _STROBE_BITS >> register & 1:
        _apply_write(console, tables, register, value, cpu.cycle)
    if not likely(frame_cycle < _MAX_FRAME_CYCLES and not console.is_frame_complete):
        console.is_frame_complete = True
        cpu.instruction_budget = 0


@jit_function
def _apply_write(console: Record, tables: Record, register: int, value: int, cycle: int) -> None:
    """Store `value` immediately, but advance the beam before a mask or a color changes."""
    register &= 0x3F
    clock = get_clock(console, cycle)
    update_clock = clock + tables.write_delays[register]
    if reg.PF0 <= register <= reg.PF2:
        update_clock += -update_clock & 3
    if console.has_deferred_updates or register in (reg.VBLANK, reg.CTRLPF):
        advance_beam(console, tables, update_clock)  # here the beam reads the register directly
    old_value = console.registers[register]
    console.registers[register] = value

    if register == reg.GRP0:
        _write_graphics(console, tables, PLAYER0, value != old_value, update_clock)
    elif register == reg.GRP1:
        _write_graphics(console, tables, PLAYER1, value != old_value, update_clock)
        if _latch_graphics(console, BALL, reg.ENABL, reg.VDELBL):
            _update_object(console, tables, BALL, update_clock)
    elif register in (reg.PF0, reg.PF1, reg.PF2):
        mask = sprites.get_playfield_mask(console, tables)
        _update_mask(console, tables, PLAYFIELD, mask, update_clock)
    elif register in (reg.COLUP0, reg.COLUP1, reg.COLUPF, reg.COLUBK):
        if console.is_rendering:
            advance_beam(console, tables, update_clock)
        console.colors[register - reg.COLUP0 & 3] = tables.pixel_values[value >> 1 & 0x7F]
    elif register in (reg.ENAM0, reg.ENAM1, reg.ENABL):
        _update_object(console, tables, register - reg.ENAM0 + MISSILE0, update_clock)
    elif register == reg.HMOVE:
        _apply_hmove(console, tables, cycle)
    elif register == reg.HMCLR:
        for object_id in range(state.MOVABLE_COUNT):
            console.registers[reg.HMP0 + object_id] = 0
    elif register in (reg.RESP0, reg.RESP1, reg.RESM0, reg.RESM1, reg.RESBL):
        _reset_position(console, tables, register - reg.RESP0, cycle, update_clock)
    elif register in (reg.NUSIZ0, reg.NUSIZ1):
        player = register & 1
        if value != old_value or console.skips_first_copy[player]:
            console.skips_first_copy[player] = False
            _update_object(console, tables, player, update_clock)
            _update_object(console, tables, MISSILE0 + player, update_clock)
    elif register in (reg.REFP0, reg.REFP1, reg.VDELP0, reg.VDELP1):
        _update_object(console, tables, ~register & 1, update_clock)  # REFP0 and VDELP0 are odd
    elif register == reg.VDELBL:
        _update_object(console, tables, BALL, update_clock)
    elif register == reg.CTRLPF:
        _write_ctrlpf(console, tables, clock)
    elif register in (reg.RESMP0, reg.RESMP1):
        if old_value & ~value & reg.ENABLE:
            _center_missile(console, register & 1)
        _update_object(console, tables, MISSILE0 + (register & 1), update_clock)
    elif register == reg.CXCLR:
        advance_beam(console, tables, update_clock)
        console.collisions = 0
    elif register == reg.VBLANK:
        if old_value & ~value & reg.GROUND_PADDLES:
            console.charge_start_cycle = cycle
    elif register == reg.VSYNC:
        _write_vsync(console, value, cycle)


@jit_inline
def _update_mask(console: Record, tables: Record, object_id: int, mask: Mask, clock: int) -> None:
    """If `mask` differs from the stored mask, advance the beam to `clock` and store it."""
    if is_nonzero(xor_masks(mask, load_mask(console.masks[object_id]))):
        advance_beam(console, tables, clock)
        sprites.store_mask(console, object_id, mask)


@jit_inline
def _write_graphics(console: Record, tables: Record, player: int, is_new: bool, clock: int) -> None:
    """Handle a GRP write for `player`, which also latches the other player's delayed graphics."""
    if is_new and not console.registers[reg.VDELP0 + player] & 1:
        mask = sprites.get_player_mask(console, tables, player)
        _update_mask(console, tables, player, mask, clock)
    other = 1 - player
    if _latch_graphics(console, other, reg.GRP0 + other, reg.VDELP0 + other):
        _update_mask(console, tables, other, sprites.get_player_mask(console, tables, other), clock)


@jit_inline
def _latch_graphics(console: Record, object_id: int, register: int, vdel_register: int) -> bool:
    """Copy `register` to `delayed_graphics`. Return whether the object's mask may have changed."""
    is_new = console.delayed_graphics[object_id] != console.registers[register]
    console.delayed_graphics[object_id] = console.registers[register]
    return is_new & console.registers[vdel_register] & 1 != 0


@jit_function
def _update_object(console: Record, tables: Record, object_id: int, clock: int) -> None:
    """Recompute the mask of the movable object `object_id`, effective at `clock`."""
    object_id &= 7
    if object_id == BALL:
        mask = sprites.get_ball_mask(console, tables)
    elif object_id >= MISSILE0:
        mask = sprites.get_missile_mask(console, tables, object_id & 1)
    else:
        mask = sprites.get_player_mask(console, tables, object_id)
    _update_mask(console, tables, object_id, mask, clock)


@jit_inline
def _apply_hmove(console: Record, tables: Record, cycle: int) -> None:
    clock = get_clock(console, cycle)
    line, line_cycle = divmod(clock // reg.CLOCKS_PER_CYCLE, reg.LINE_CYCLES)
    console.last_hmove_cycle = cycle
    if tables.hmove_blanks and not motion.LAST_BLANK_CYCLE < line_cycle < reg.LINE_CYCLES - 1:
        if console.is_rendering:
            advance_beam(console, tables, clock)
        blank_line = line + (line_cycle > motion.LAST_BLANK_CYCLE)
        console.hmove_blank_line = max(blank_line, tables.first_scanline)
    for index in range(state.MOVABLE_COUNT):
        offset = tables.hmove_offsets[line_cycle, console.registers[reg.HMP0 + index] >> 4]
        if offset or (index <= PLAYER1 and console.skips_first_copy[index]):
            console.positions[index] = motion.wrap_position(console.positions[index] + offset)
            if index <= PLAYER1:
                console.skips_first_copy[index] = False
            _update_object(console, tables, index, clock)


@jit_function
def _reset_position(console: Record, tables: Record, index: int, cycle: int, clock: int) -> None:
    """Handle the reset strobe of the movable object `index` at `cycle`, effective at `clock`."""
    line_clock = get_clock(console, cycle) % reg.LINE_CLOCKS
    position = motion.get_reset_position(index, line_clock, cycle - console.last_hmove_cycle)
    if index <= PLAYER1:
        distance = motion.wrap_position(position - console.positions[index])
        phase = tables.copy_phases[console.registers[reg.NUSIZ0 + index] & 7, distance]
        is_drawing = phase == motion.DRAWING_COPY
        advance_beam(console, tables, clock + _COPY_DELAY_CLOCKS if is_drawing else clock)
        console.skips_first_copy[index] = phase != motion.STARTING_COPY
        console.has_deferred_updates = True
    console.positions[index] = position
    _update_object(console, tables, index, clock)


@jit_function
def _write_ctrlpf(console: Record, tables: Record, clock: int) -> None:
    is_reflected = console.registers[reg.CTRLPF] & reg.REFLECT
    if is_reflected != console.is_playfield_reflected:
        if clock % reg.LINE_CLOCKS < reg.HBLANK_CLOCKS + state.WIDTH // 2 - 1:
            console.is_playfield_reflected = is_reflected
            sprites.store_mask(console, PLAYFIELD, sprites.get_playfield_mask(console, tables))
        else:
            console.has_deferred_updates = True
    _update_object(console, tables, BALL, clock)


@jit_function
def _center_missile(console: Record, player: int) -> None:
    half_width = 4 * sprites.PLAYER_SCALES[console.registers[reg.NUSIZ0 + player] & 7]
    center = motion.wrap_position(console.positions[player] + half_width)
    console.positions[MISSILE0 + player] = center


@jit_function
def _write_vsync(console: Record, value: int, cycle: int) -> None:
    """Complete the frame at the end of a VSYNC pulse that lasted at least one scanline."""
    if value & reg.ENABLE:
        console.vsync_start_cycle = cycle
    elif cycle >= console.vsync_start_cycle + reg.LINE_CYCLES:
        console.vsync_start_cycle = _NO_VSYNC
        console.is_frame_complete = True
