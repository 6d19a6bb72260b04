"""The 6507's arithmetic and status flags."""

from asyncrl.envs.atari.opcodes import Op
from asyncrl.envs.kernels.intrinsics import likely
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

INTERRUPT_DISABLE, DECIMAL = 0x04, 0x08
_BREAK_AND_UNUSED = 0x30  # always set in a pushed status byte


@jit_inline
def is_negative(cpu: Record) -> bool:
    return cpu.nz_result & 0x180 != 0


@jit_inline
def is_zero(cpu: Record) -> bool:
    return cpu.nz_result & 0xFF == 0


@jit_inline
def get_status(cpu: Record) -> int:
    nv_bits = is_negative(cpu) << 7 | cpu.overflow >> 1 & 0x40
    return nv_bits | _BREAK_AND_UNUSED | cpu.mode_flags | is_zero(cpu) << 1 | cpu.carry


@jit_inline
def set_status(cpu: Record, bits: int) -> None:
    cpu.nz_result, cpu.overflow, cpu.carry = (bits & 0x80) << 1 | ~bits & 2, bits << 1, bits & 1
    cpu.mode_flags = bits & (INTERRUPT_DISABLE | DECIMAL)


@jit_inline
def update_nz(cpu: Record, value: int) -> int:
    """Set the N and Z flags from the low byte of `value`, and return that byte."""
    cpu.nz_result = value & 0xFF
    return value & 0xFF


@jit_inline
def execute_read_op(cpu: Record, op: int, value: int) -> None:
    """Execute the load, logic, arithmetic or comparison `op` on the operand `value`."""
    if op == Op.LDA:
        cpu.a = update_nz(cpu, value)
    elif op == Op.LDX:
        cpu.x = update_nz(cpu, value)
    elif op == Op.LDY:
        cpu.y = update_nz(cpu, value)
    elif op == Op.ORA:
        cpu.a = update_nz(cpu, cpu.a | value)
    elif op == Op.AND:
        cpu.a = update_nz(cpu, cpu.a & value)
    elif op == Op.EOR:
        cpu.a = update_nz(cpu, cpu.a ^ value)
    elif op == Op.BIT:
        cpu.nz_result, cpu.overflow = (value & 0x80) << 1 | cpu.a & value, value << 1
    elif op <= Op.SBC:
        _add_with_carry(cpu, value, op == Op.SBC)
    else:
        register = cpu.a if op == Op.CMP else cpu.x if op == Op.CPX else cpu.y
        cpu.carry = register >= value
        update_nz(cpu, register - value)


@jit_inline
def execute_modify_op(cpu: Record, op: int, value: int) -> int:
    """Return `value` after the shift, rotation, increment or decrement `op`, and set the flags."""
    if op >= Op.INC:
        return update_nz(cpu, value + 1 if op == Op.INC else value - 1)
    if op <= Op.ROL:
        result, cpu.carry = value << 1 | (cpu.carry if op == Op.ROL else 0), value >> 7
    else:
        result, cpu.carry = value >> 1 | (cpu.carry << 7 if op == Op.ROR else 0), value & 1
    return update_nz(cpu, result)


@jit_function
def decode_bcd(byte: int) -> int:
    return 10 * (byte >> 4) + (byte & 0x0F)


@jit_inline
def _add_with_carry(cpu: Record, value: int, is_subtraction: bool) -> None:
    addend = value ^ 0xFF if is_subtraction else value
    total = cpu.a + addend + cpu.carry
    if not likely(cpu.mode_flags & DECIMAL == 0):
        total, addend = _add_bcd(cpu.a, value, cpu.carry, is_subtraction), value
    cpu.overflow = (cpu.a ^ total) & (addend ^ total)
    cpu.a, cpu.carry = update_nz(cpu, total), total >> 8


@jit_function
def _add_bcd(a: int, b: int, carry: int, is_subtraction: bool) -> int:
    """Return the BCD result, with the carry in bit 8. Digits above 9 and N, V and Z follow ALE."""
    if is_subtraction:
        total, carry_out = decode_bcd(a) - decode_bcd(b) - 1 + carry, a + carry > b
    else:
        total = decode_bcd(a) + decode_bcd(b) + carry
        carry_out = total > 99
    tens, units = divmod((total + 100 if total < 0 else total) & 0xFF, 10)
    return carry_out << 8 | tens % 10 << 4 | units
