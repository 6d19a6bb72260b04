"""The first player's joystick or paddle, and the console switches."""

from asyncrl.envs.atari.games import DOWN, FIRE, LEFT, NO_PADDLE, RESET, RIGHT, SELECT, UP
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.simulator import Record

# ALE's paddle resistance range, and its change per frame.
_MIN_OHMS, _MAX_OHMS, _OHMS_PER_FRAME = 27_450, 790_196, 23_000
_CENTER_OHMS = (_MIN_OHMS + _MAX_OHMS) // 2
_CHARGE_CYCLES_PER_MEGOHM = 19_040

_DEFAULT_SWITCHES = 0b0011_1111  # both difficulties at B, color on, RESET and SELECT released


@jit_function
def reset_paddle(console: Record) -> None:
    console.paddle_resistance = _CENTER_OHMS
    console.charge_start_cycle = 0


@jit_function
def apply_inputs(console: Record, inputs: int) -> None:
    """Press the input bits `inputs` for one frame. LEFT and RIGHT also rotate the paddle."""
    console.inputs = inputs
    delta = _OHMS_PER_FRAME if inputs & LEFT else -_OHMS_PER_FRAME if inputs & RIGHT else 0
    console.paddle_resistance = min(max(console.paddle_resistance + delta, _MIN_OHMS), _MAX_OHMS)


@jit_function
def read_port_a(console: Record, tables: Record) -> int:
    """Return SWCHA: the joystick directions or the paddle button, active low."""
    if tables.paddle == NO_PADDLE:
        return 0xFF ^ (console.inputs & (UP | DOWN | LEFT | RIGHT)) << 4 * (1 - tables.joystick)
    return 0xFF ^ 0x80 >> tables.paddle if console.inputs & FIRE else 0xFF


@jit_function
def read_port_b(console: Record) -> int:
    """Return SWCHB: the console switches, active low."""
    pressed_bits = (1 if console.inputs & RESET else 0) | (2 if console.inputs & SELECT else 0)
    return _DEFAULT_SWITCHES ^ pressed_bits


@jit_function
def is_fire_released(console: Record, tables: Record, joystick: int) -> bool:
    return joystick != tables.joystick or tables.paddle != NO_PADDLE or not console.inputs & FIRE


@jit_function
def is_charged(console: Record, tables: Record, paddle: int, cycle: int, is_grounded: bool) -> bool:
    """Return whether the capacitor of paddle index `paddle` is charged at `cycle`."""
    if tables.paddle == NO_PADDLE:
        return False
    if paddle >= 2:
        return True  # ALE gives paddles 2 and 3 zero resistance
    resistance = console.paddle_resistance if paddle == tables.paddle else _CENTER_OHMS
    elapsed_cycles = cycle - console.charge_start_cycle
    return not is_grounded and elapsed_cycles * 1_000_000 > resistance * _CHARGE_CYCLES_PER_MEGOHM
