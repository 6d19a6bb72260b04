"""Fast-forwards loops that poll the RIOT timer, without changing their results."""

from asyncrl.envs.atari import cartridge, riot
from asyncrl.envs.atari.opcodes import OPS, Op
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

_LOOP_BRANCH_OFFSET = 0xFB  # -5: branches back to the 3-byte timer read
_ITERATION_CYCLES, _ITERATION_INSTRUCTIONS = 7, 2


@jit_inline
def skip_iterations(cpu: Record, console: Record, tables: Record, op: int, address: int) -> None:
    """Skip ahead in a polling loop. Call it before `op` reads the timer register `address`."""
    iteration_cycles = _ITERATION_CYCLES + ((cpu.pc - 3 ^ cpu.pc + 2) & 0xFF00 != 0)
    next_instruction = cartridge.get_decoded_instruction(cpu, tables)
    idle_cycles = _count_idle_cycles(console, op, address, next_instruction, cpu.cycle)
    if idle_cycles > iteration_cycles:
        max_iteration_count = cpu.instruction_budget // _ITERATION_INSTRUCTIONS
        iteration_count = min(idle_cycles // iteration_cycles, max_iteration_count)
        cpu.cycle += iteration_count * iteration_cycles
        cpu.instruction_budget -= iteration_count * _ITERATION_INSTRUCTIONS


@jit_function
def _count_idle_cycles(console: Record, op: int, address: int, branch: int, cycle: int) -> int:
    """Return the cycles for which the instruction `branch` is guaranteed to repeat the read."""
    if branch >> 8 != _LOOP_BRANCH_OFFSET:
        return 0
    branch_op, remaining_cycles = OPS[branch & 0xFF], riot.get_remaining_cycles(console, cycle)
    if address & 7 == riot.TIMINT:
        return remaining_cycles if branch_op == Op.BPL else 0
    interval = 1 << console.timer_shift
    if branch_op == Op.BNE and op != Op.BIT:
        return remaining_cycles - interval
    if branch_op == Op.BPL and remaining_cycles < 0x80 * interval:
        return remaining_cycles
    return remaining_cycles - 0x80 * interval if branch_op == Op.BMI else 0
