"""Address decoding: routes the CPU's reads and writes to the cartridge, the TIA and the RIOT.

As in ALE, an instruction makes all its accesses on its last cycle, and makes no dummy accesses.
`open_bus` is the last byte on the data bus, which a read returns in the bits that no chip drives.
"""

from asyncrl.envs.atari import cartridge, riot, tia
from asyncrl.envs.atari.opcodes import LENGTHS
from asyncrl.envs.kernels.intrinsics import likely
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

_RIOT_SELECT, _IO_SELECT = 0x80, 0x200  # A7 selects the RIOT; A9, its ports and timer over its RAM
_TIMER_SELECT = _RIOT_SELECT | _IO_SELECT | riot.INTIM


@jit_inline
def is_timer(address: int) -> bool:
    return address & (cartridge.CHIP_SELECT | _TIMER_SELECT) == _TIMER_SELECT


@jit_inline
def read_byte(cpu: Record, console: Record, tables: Record, address: int, open_bus: int) -> int:
    if _is_ram(address):
        return console.ram[address & 0x7F] & 0xFF
    if likely(cartridge.is_rom_below_hotspots(address)):
        return tables.rom[cartridge.get_rom_offset(console, address)] & 0xFF
    value = _read_chip(console, tables, address, cpu.cycle, open_bus)
    if address & cartridge.CHIP_SELECT:
        cartridge.update_code_offset(cpu, console)
    return value & 0xFF


@jit_inline
def write_byte(cpu: Record, console: Record, tables: Record, address: int, value: int) -> None:
    if _is_ram(address):
        console.ram[address & 0x7F] = value
    elif likely(address & (cartridge.CHIP_SELECT | _RIOT_SELECT) == 0):
        tia.write_register(cpu, console, tables, address, value)
    elif address & cartridge.CHIP_SELECT:
        cartridge.switch_banks(console, tables, address)
        cartridge.update_code_offset(cpu, console)
    else:
        riot.write_register(console, address, value, cpu.cycle)


@jit_function
def read_word(console: Record, tables: Record, address: int, cycle: int) -> int:
    """Read a little-endian word. As on the 6502, `address + 1` wraps within its 256-byte page."""
    low_byte = _read_chip(console, tables, address, cycle, address)
    next_address = address & 0xFF00 | address + 1 & 0xFF
    return low_byte | _read_chip(console, tables, next_address, cycle, low_byte) << 8


@jit_inline
def read_zero_page_word(console: Record, tables: Record, address: int, cycle: int) -> int:
    if likely(_RIOT_SELECT <= address < 0xFF):
        ram_index = address & 0x7F
        return console.ram[ram_index] | console.ram[ram_index + 1] * 0x100
    return read_word(console, tables, address, cycle)


@jit_inline
def fetch_instruction(cpu: Record, console: Record, tables: Record) -> int:
    """Return the instruction at `cpu.pc` as `operand << 8 | opcode`."""
    instruction = cartridge.get_decoded_instruction(cpu, tables)
    if likely(instruction >= 0):
        return instruction
    instruction = _fetch_bytes(console, tables, cpu.pc, cpu.cycle)
    cartridge.update_code_offset(cpu, console)
    return instruction


@jit_inline
def _is_ram(address: int) -> bool:
    return address & (cartridge.CHIP_SELECT | _RIOT_SELECT | _IO_SELECT) == _RIOT_SELECT


@jit_function
def _fetch_bytes(console: Record, tables: Record, pc: int, cycle: int) -> int:
    instruction = byte = length = 0
    while length < LENGTHS[instruction & 0xFF]:
        byte = _read_chip(console, tables, pc + length, cycle, byte)
        instruction |= byte << 8 * length
        length += 1
    return instruction


@jit_function
def _read_chip(console: Record, tables: Record, address: int, cycle: int, open_bus: int) -> int:
    """Read a byte from the chip that `address` selects, with the side effects of the access."""
    if address & cartridge.CHIP_SELECT:
        cartridge.switch_banks(console, tables, address)
        return tables.rom[cartridge.get_rom_offset(console, address)] & 0xFF
    if not address & _RIOT_SELECT:
        return tia.read_register(console, tables, address, cycle) | open_bus & 0x3F
    if address & _IO_SELECT:
        return riot.read_register(console, tables, address, cycle)
    return console.ram[address & 0x7F] & 0xFF
