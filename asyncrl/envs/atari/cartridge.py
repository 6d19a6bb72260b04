"""The cartridge: a ROM mapped into four 1 KB slots, bank-switched by accesses to hotspots.

`tables.decoded_rom` contains `operand << 8 | opcode` for each ROM offset. Each of its pages has an
undecoded guard page on either side, which catches execution that runs or branches out of the page.
"""

from dataclasses import dataclass, field

import numpy as np

from asyncrl.envs.atari.opcodes import LENGTHS
from asyncrl.envs.kernels.jit import jit_function, jit_inline
from asyncrl.envs.kernels.simulator import Record

CHIP_SELECT = 0x1000  # address line A12
_PAGE_SIZE, _SLOT_COUNT = 0x400, 4
_MAX_ROM_SIZE = 16 * _PAGE_SIZE
_FIRST_HOTSPOT, _HOTSPOT_COUNT = 0x1FE0, 32
_UNDECODED = -1  # marks an instruction that must be fetched byte by byte
_UNCHANGED = -1  # marks a slot that a hotspot does not switch
_D000_INDEX, _F000_INDEX = 4, 12  # of the first slot of each ROM mirror in `console.page_offsets`

TABLE_FIELDS = [
    ("rom", "u1", _MAX_ROM_SIZE),
    ("decoded_rom", "i4", 2 * _MAX_ROM_SIZE + 4 * _PAGE_SIZE),
    ("initial_page_offsets", "u2", 16),
    ("hotspot_pages", "i2", (_HOTSPOT_COUNT, _SLOT_COUNT)),  # the page that each maps to each slot
]


@dataclass(frozen=True)
class _BankScheme:
    initial_pages: tuple[int, ...]  # the page in each slot after a reset
    hotspots: dict[int, tuple[int, ...]] = field(default_factory=dict)
    d000_pages: tuple[int, ...] = ()  # for a cartridge that maps other pages while A13 is low


def _map_slot(slot: int, page: int) -> tuple[int, ...]:
    return tuple(page if index == slot else _UNCHANGED for index in range(_SLOT_COUNT))


_BANKS = [tuple(range(_SLOT_COUNT * bank, _SLOT_COUNT * (bank + 1))) for bank in range(4)]
_SCHEMES = {
    "2K": _BankScheme((0, 1, 0, 1)),
    "4K": _BankScheme(_BANKS[0]),
    "F8": _BankScheme(_BANKS[1], {0x1FF8 + bank: _BANKS[bank] for bank in range(2)}),
    "F6": _BankScheme(_BANKS[0], {0x1FF6 + bank: _BANKS[bank] for bank in range(4)}),
    "E0": _BankScheme(_BANKS[1], {0x1FE0 + i: _map_slot(*divmod(i, 8)) for i in range(24)}),
    "FE": _BankScheme(_BANKS[0], d000_pages=_BANKS[1]),
}
_SCHEME_BY_ROM_SIZE = {2048: "2K", 4096: "4K", 8192: "F8", 16384: "F6"}


def fill_tables(tables: Record, rom: bytes, scheme_name: str | None) -> None:
    """Fill `TABLE_FIELDS`. If `scheme_name` is None, the size of `rom` selects the scheme."""
    scheme = _SCHEMES[scheme_name or _SCHEME_BY_ROM_SIZE[len(rom)]]
    tables.rom[: len(rom)] = np.frombuffer(rom, np.uint8)
    tables.decoded_rom[:] = _UNDECODED
    code_pages = _decode_rom(tables.rom.astype(int), bool(scheme.hotspots)).reshape(-1, _PAGE_SIZE)
    tables.decoded_rom[: 2 * _MAX_ROM_SIZE].reshape(-1, 2, _PAGE_SIZE)[:, 1] = code_pages
    # The address ranges of the other chips map to the undecoded page past the end of the ROM.
    pages = np.full(len(tables.initial_page_offsets), _MAX_ROM_SIZE // _PAGE_SIZE)
    pages[_D000_INDEX:][:_SLOT_COUNT] = scheme.d000_pages or scheme.initial_pages
    pages[_F000_INDEX:][:_SLOT_COUNT] = scheme.initial_pages
    tables.initial_page_offsets[:] = _PAGE_SIZE * pages
    tables.hotspot_pages[:] = _UNCHANGED
    for address, slot_pages in scheme.hotspots.items():
        tables.hotspot_pages[address - _FIRST_HOTSPOT] = slot_pages


def _decode_rom(rom: np.ndarray, has_hotspots: bool) -> np.ndarray:
    """Decode every offset of `rom`, except where a fetch could leave its page or switch banks."""
    lengths, offsets = LENGTHS[rom], np.arange(len(rom))
    code = rom | np.roll(rom, -1) * (lengths > 1) << 8 | np.roll(rom, -2) * (lengths > 2) << 16
    is_unsafe = offsets % _PAGE_SIZE + lengths > _PAGE_SIZE
    if has_hotspots:
        is_unsafe |= offsets % (_SLOT_COUNT * _PAGE_SIZE) + lengths > _FIRST_HOTSPOT - CHIP_SELECT
    return np.where(is_unsafe, _UNDECODED, code)


@jit_function
def reset_banks(console: Record, tables: Record) -> None:
    for page in range(len(console.page_offsets)):
        console.page_offsets[page] = tables.initial_page_offsets[page]


@jit_inline
def get_rom_offset(console: Record, address: int) -> int:
    return console.page_offsets[address >> 10 & 15] + (address & _PAGE_SIZE - 1)


@jit_inline
def update_code_offset(cpu: Record, console: Record) -> None:
    """Recompute `cpu.code_offset`. Call it after a jump or an access that may switch banks."""
    page_offset = console.page_offsets[cpu.pc >> 10 & 15]
    cpu.code_offset = 2 * page_offset + _PAGE_SIZE - (cpu.pc & -_PAGE_SIZE)


@jit_inline
def get_decoded_instruction(cpu: Record, tables: Record) -> int:
    """Return `operand << 8 | opcode` at `cpu.pc`, or -1 if that address is not predecoded."""
    return tables.decoded_rom[np.uint32(cpu.pc + cpu.code_offset)]


@jit_inline
def is_rom_below_hotspots(address: int) -> bool:
    return CHIP_SELECT <= address & 0x1FFF < _FIRST_HOTSPOT


@jit_function
def switch_banks(console: Record, tables: Record, address: int) -> None:
    """Remap the slots if the cartridge address `address` is a hotspot."""
    if is_rom_below_hotspots(address):
        return
    for slot in range(_SLOT_COUNT):
        page = tables.hotspot_pages[address & _HOTSPOT_COUNT - 1, slot]
        if page != _UNCHANGED:
            console.page_offsets[_D000_INDEX + slot] = page * _PAGE_SIZE
            console.page_offsets[_F000_INDEX + slot] = page * _PAGE_SIZE
