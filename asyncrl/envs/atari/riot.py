"""The I/O ports and interval timer of the 6532 RIOT. `bus` accesses its RAM directly."""

from asyncrl.envs.atari.controllers import read_port_a, read_port_b
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.simulator import Record

SWCHB, INTIM, TIMINT = 2, 4, 5
_TIMER_SELECT = 0x04  # address line A2 selects the timer over the ports
_TIMER_WRITE_SELECT = 0x14
_TIMER_SHIFTS = 0, 3, 6, 10  # log2 of the intervals of TIM1T, TIM8T, TIM64T and T1024T


@jit_function
def reset_state(console: Record, timer_value: int) -> None:
    console.port_directions[0] = console.port_directions[1] = 0
    _start_timer(console, timer_value, 6, 0)


@jit_function
def read_register(console: Record, tables: Record, address: int, cycle: int) -> int:
    if address & _TIMER_SELECT:
        return _read_timer_flag(console, cycle) if address & 1 else _read_timer(console, cycle)
    if address & 1:
        return console.port_directions[address >> 1 & 1] & 0xFF
    return read_port_b(console) if address & SWCHB else read_port_a(console, tables)


@jit_function
def write_register(console: Record, address: int, value: int, cycle: int) -> None:
    if address & _TIMER_WRITE_SELECT == _TIMER_WRITE_SELECT:
        _start_timer(console, value, _TIMER_SHIFTS[address & 3], cycle)
    elif address & (_TIMER_SELECT | 1) == 1:
        console.port_directions[address >> 1 & 1] = value


@jit_function
def get_remaining_cycles(console: Record, cycle: int) -> int:
    """Return the cycles from `cycle` to the timer's expiry. If >= 0, its high bits are INTIM."""
    return (console.timer_start_value << console.timer_shift) - (cycle - console.timer_start_cycle)


@jit_function
def _start_timer(console: Record, value: int, shift: int, cycle: int) -> None:
    console.timer_start_value, console.timer_shift, console.timer_start_cycle = value, shift, cycle
    console.timer_read_delay = 0


@jit_function
def _read_timer(console: Record, cycle: int) -> int:
    """Return INTIM. An expired timer decrements every cycle until read, then every interval."""
    remaining_cycles = get_remaining_cycles(console, cycle)
    if remaining_cycles >= 0:
        return remaining_cycles >> console.timer_shift
    if remaining_cycles < -1 and not console.timer_read_delay:
        console.timer_read_delay = -remaining_cycles
    if console.timer_read_delay:
        return (remaining_cycles >> console.timer_shift) + 1 - console.timer_read_delay & 0xFF
    return remaining_cycles & 0xFF


@jit_function
def _read_timer_flag(console: Record, cycle: int) -> int:
    return 0x80 if get_remaining_cycles(console, cycle) < 0 and not console.timer_read_delay else 0
