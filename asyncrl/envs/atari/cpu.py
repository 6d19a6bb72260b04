"""The 6507 interpreter.

Every instruction passes through the same stages: address, read, compute, write. On a GPU this
limits divergence between the consoles of a warp, which execute different instructions. On a CPU the
compiler specializes the stages for each opcode and eliminates the dead code.
"""

from numba.extending import register_jitable

from asyncrl.envs.atari import alu, bus, cartridge, idle_loops
from asyncrl.envs.atari.alu import DECIMAL, INTERRUPT_DISABLE, update_nz
from asyncrl.envs.atari.opcodes import CYCLES, LENGTHS, MODES, OPS, Mode, Op
from asyncrl.envs.kernels.intrinsics import copy_record, copy_to_stack, make_switch
from asyncrl.envs.kernels.jit import jit_function, jit_inline, jit_with_cpu_override
from asyncrl.envs.kernels.simulator import Record

_STACK_BASE = 0x100
_PLA_OPCODE = 0x68
_RESET_VECTOR, _BREAK_VECTOR = 0xFFFC, 0xFFFE


@jit_function
def reset_state(console: Record, tables: Record) -> None:
    cpu = console.cpu
    cpu.cycle = cpu.a = cpu.x = cpu.y = 0
    cpu.sp = 0xFF
    alu.set_status(cpu, 0)
    cpu.pc = bus.read_word(console, tables, _RESET_VECTOR, 0)


@jit_function
def run_instructions(console: Record, tables: Record, instruction_count: int) -> None:
    """Execute `instruction_count` instructions, or fewer if the frame completes first."""
    cpu = copy_to_stack(console.cpu)
    cpu.instruction_budget = instruction_count
    cartridge.update_code_offset(cpu, console)
    while cpu.instruction_budget > 0:
        cpu.instruction_budget -= 1
        instruction = bus.fetch_instruction(cpu, console, tables)
        _dispatch_opcode(instruction & 0xFF, (instruction >> 8 & 0xFFFF, cpu, console, tables))
    copy_record(console.cpu, cpu)


@register_jitable(forceinline=True)  # optimized eagerly, so that the per-opcode copies are small
def _run_opcode(opcode: int, operand: int, cpu: Record, console: Record, tables: Record) -> None:
    op, mode = OPS[opcode], MODES[opcode]
    cpu.pc += LENGTHS[opcode]
    cpu.cycle += CYCLES[opcode]
    if op <= Op.STY:
        _execute_data_op(cpu, console, tables, op, mode, operand)
    elif op <= Op.BEQ:
        _execute_branch(cpu, op, operand)
    elif op <= Op.PLP:
        _execute_jump_or_stack_op(cpu, console, tables, op, mode, operand)
    else:
        _execute_register_op(cpu, op)


@jit_with_cpu_override(make_switch(_run_opcode, len(OPS)))
def _dispatch_opcode(opcode: int, arguments: tuple[int, Record, Record, Record]) -> None:
    _run_opcode(opcode, *arguments)


@jit_inline
def _execute_data_op(
    cpu: Record, console: Record, tables: Record, op: int, mode: int, operand: int
) -> None:
    """Execute a read, read-modify-write or write instruction."""
    is_in_memory = mode >= Mode.ZERO_PAGE
    address, open_bus = _resolve_address(cpu, console, tables, op, mode, operand)
    if mode == Mode.ABSOLUTE and (op <= Op.LDY or op == Op.BIT) and bus.is_timer(address):
        idle_loops.skip_iterations(cpu, console, tables, op, address)
    if op >= Op.STA:
        value = cpu.a if op == Op.STA else cpu.x if op == Op.STX else cpu.y
    elif is_in_memory:
        value = bus.read_byte(cpu, console, tables, address, open_bus)
    else:
        value = operand if mode == Mode.IMMEDIATE else cpu.a
    if op <= Op.BIT:
        alu.execute_read_op(cpu, op, value)
        return
    if op <= Op.DEC:
        value = alu.execute_modify_op(cpu, op, value)
    if is_in_memory:
        bus.write_byte(cpu, console, tables, address, value)
    else:
        cpu.a = value


@jit_inline
def _resolve_address(
    cpu: Record, console: Record, tables: Record, op: int, mode: int, operand: int
) -> tuple[int, int]:
    """Return the effective address, and the last byte read to compute it (the open-bus value)."""
    uses_x = mode in (Mode.ZERO_PAGE_X, Mode.ABSOLUTE_X)
    uses_y = mode in (Mode.ZERO_PAGE_Y, Mode.ABSOLUTE_Y, Mode.INDIRECT_Y)
    index = cpu.x if uses_x else cpu.y if uses_y else 0
    if mode <= Mode.ZERO_PAGE_Y:
        return operand + index & 0xFF, operand
    base = operand
    if mode <= Mode.INDIRECT_Y:
        pointer = operand + (cpu.x if mode == Mode.INDIRECT_X else 0) & 0xFF
        base = bus.read_zero_page_word(console, tables, pointer, cpu.cycle)
    if op <= Op.BIT:
        cpu.cycle += (base & 0xFF) + index >> 8  # the page-crossing penalty
    return base + index, base >> 8


@jit_inline
def _execute_branch(cpu: Record, op: int, offset: int) -> None:
    if op <= Op.BVS:
        is_set = alu.is_negative(cpu) if op <= Op.BMI else cpu.overflow & 0x80 != 0
    else:
        is_set = cpu.carry != 0 if op <= Op.BCS else alu.is_zero(cpu)
    if is_set == (op in (Op.BMI, Op.BVS, Op.BCS, Op.BEQ)):
        target = cpu.pc + (offset ^ 0x80) - 0x80
        cpu.cycle += 2 if (target ^ cpu.pc) & 0xFF00 else 1
        cpu.pc = target


@jit_inline
def _execute_jump_or_stack_op(
    cpu: Record, console: Record, tables: Record, op: int, mode: int, operand: int
) -> None:
    if op in (Op.JSR, Op.BRK):
        return_address = cpu.pc - 1 if op == Op.JSR else cpu.pc + 1
        _push_byte(cpu, console, tables, return_address >> 8 & 0xFF)
        _push_byte(cpu, console, tables, return_address & 0xFF)
    if op in (Op.PHA, Op.PHP, Op.BRK):
        _push_byte(cpu, console, tables, cpu.a if op == Op.PHA else alu.get_status(cpu))
    if op == Op.PLA:
        cpu.a = update_nz(cpu, _pull_byte(cpu, console, tables))
    if op in (Op.PLP, Op.RTI):
        alu.set_status(cpu, _pull_byte(cpu, console, tables))
    if op in (Op.RTS, Op.RTI):
        low_byte = _pull_byte(cpu, console, tables)
        cpu.pc = (low_byte | _pull_byte(cpu, console, tables) << 8) + (op == Op.RTS)
    elif op == Op.BRK:
        cpu.mode_flags |= INTERRUPT_DISABLE
        cpu.pc = bus.read_word(console, tables, _BREAK_VECTOR, cpu.cycle)
    elif mode == Mode.INDIRECT:
        cpu.pc = bus.read_word(console, tables, operand, cpu.cycle)
    elif mode == Mode.ABSOLUTE:
        cpu.pc = operand
    if op <= Op.RTI:  # the jumps
        cartridge.update_code_offset(cpu, console)


@jit_inline
def _push_byte(cpu: Record, console: Record, tables: Record, value: int) -> None:
    bus.write_byte(cpu, console, tables, _STACK_BASE | cpu.sp & 0xFF, value)
    cpu.sp = cpu.sp - 1 & 0xFF


@jit_inline
def _pull_byte(cpu: Record, console: Record, tables: Record) -> int:
    """Pull a byte from the stack.

    The open bus is the byte at `sp`, or the opcode if `sp` is outside RAM. Alien depends on it.
    """
    open_bus = console.ram[cpu.sp & 0x7F] & 0xFF if cpu.sp & 0x80 else _PLA_OPCODE
    cpu.sp = cpu.sp + 1 & 0xFF
    return bus.read_byte(cpu, console, tables, _STACK_BASE | cpu.sp, open_bus)


@jit_inline
def _execute_register_op(cpu: Record, op: int) -> None:
    if op == Op.TAX:
        cpu.x = update_nz(cpu, cpu.a)
    elif op == Op.TAY:
        cpu.y = update_nz(cpu, cpu.a)
    elif op == Op.TXA:
        cpu.a = update_nz(cpu, cpu.x)
    elif op == Op.TYA:
        cpu.a = update_nz(cpu, cpu.y)
    elif op == Op.TSX:
        cpu.x = update_nz(cpu, cpu.sp)
    elif op == Op.TXS:
        cpu.sp = cpu.x
    elif op in (Op.INX, Op.DEX):
        cpu.x = update_nz(cpu, cpu.x + 1 if op == Op.INX else cpu.x - 1)
    elif op in (Op.INY, Op.DEY):
        cpu.y = update_nz(cpu, cpu.y + 1 if op == Op.INY else cpu.y - 1)
    elif op in (Op.CLC, Op.SEC):
        cpu.carry = op == Op.SEC
    elif op == Op.CLV:
        cpu.overflow = 0
    elif op != Op.NOP:
        flag = INTERRUPT_DISABLE if op <= Op.SEI else DECIMAL
        cpu.mode_flags = cpu.mode_flags | flag if op in (Op.SEI, Op.SED) else cpu.mode_flags & ~flag
