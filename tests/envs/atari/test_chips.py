"""Compares the 6507 with py65, and the TIA and RIOT with ale-py on synthetic ROMs."""

import gymnasium
import numba
import numpy as np
import pytest
from ale_py import roms
from py65.devices.mpu6502 import MPU

from asyncrl.envs.atari import alu, pixel_ops
from asyncrl.envs.atari import registers as reg
from asyncrl.envs.atari.bitmasks import pack_masks
from asyncrl.envs.atari.cpu import run_instructions
from asyncrl.envs.atari.games import GAMES
from asyncrl.envs.atari.opcodes import DOCUMENTED_OPCODES, LENGTHS, Mode, Op
from asyncrl.envs.atari.simulator import build_tables
from asyncrl.envs.atari.state import CONSOLE_DTYPE, WIDTH

N_FLAG, V_FLAG, Z_FLAG, UNUSED_FLAGS = 0x80, 0x40, 0x02, 0x30
OPCODES = {(op.name, mode.name): opcode for opcode, (op, mode) in DOCUMENTED_OPCODES.items()}


@numba.njit(_nrt=False)
def execute_instruction(consoles, tables, status):
    """Execute one instruction with the status register `status`, and return its new value."""
    alu.set_status(consoles[0].cpu, status)
    run_instructions(consoles[0], tables[0], 1)
    return alu.get_status(consoles[0].cpu)


class ReferenceMemory:
    """RAM and ROM for py65. Any other address raises `LookupError`."""

    def __init__(self, ram, rom):
        self.ram, self.rom = ram, rom

    def __getitem__(self, address):
        if address & 0x1000:
            return self.rom[address & 0xFFF]
        return self.ram[self._get_ram_index(address)]

    def __setitem__(self, address, value):
        self.ram[self._get_ram_index(address)] = value

    def _get_ram_index(self, address):
        if address & 0x1280 != 0x80:
            raise LookupError(address)
        return address & 0x7F


def test_documented_opcodes_match_py65():
    expected = {opcode: name for opcode, (name, _) in enumerate(MPU.disassemble) if name != "???"}
    assert {opcode: op.name for opcode, (op, _) in DOCUMENTED_OPCODES.items()} == expected


@pytest.mark.slow
def test_every_instruction_matches_py65():
    rng = np.random.default_rng(0)
    rom = rng.integers(256, size=4096).astype(np.uint8)
    rom[::4] = np.resize(list(DOCUMENTED_OPCODES), 1024)  # each opcode with several operands
    rom[1::8] |= 0x80
    rom[2::4] = rng.choice([0x00, 0x01, 0xF3, 0xFF], 1024)
    tables = build_tables(GAMES["alien"], rom.tobytes(), False)
    consoles = np.zeros(1, CONSOLE_DTYPE)
    consoles["page_offsets"] = tables["initial_page_offsets"]
    cpu, reference, test_counts = consoles["cpu"], MPU(), dict.fromkeys(DOCUMENTED_OPCODES, 0)
    for offset in list(range(0, 4096, 4)) * 30:
        op, mode = DOCUMENTED_OPCODES[opcode := int(rom[offset])]
        registers = dict(
            zip(("a", "x", "y", "sp"), rng.integers(256, size=4).tolist(), strict=True)
        )
        ram, status = rng.integers(256, size=128).tolist(), int(rng.integers(256))
        is_decimal = op in (Op.ADC, Op.SBC) and status & alu.DECIMAL
        if is_decimal:
            if mode == Mode.IMMEDIATE or LENGTHS[opcode] == 3 or opcode & 4 == 0:
                continue  # only operands in RAM can be made valid BCD
            registers["a"], *ram = (int(str(value), 16) for value in rng.integers(100, size=129))
        registers["pc"] = 0xF000 + offset
        consoles["ram"], cpu["cycle"] = ram, 0
        for name, value in registers.items():
            cpu[name] = value
            setattr(reference, name, value)
        reference.memory, reference.p = ReferenceMemory(ram, rom.tolist()), status
        reference.processorCycles = 3 if opcode == 0xCE else 0  # py65 undercounts absolute DEC
        try:
            reference.step()
        except LookupError:
            continue
        # In decimal mode the emulator sets N, V and Z as ALE does, which differs from py65.
        ignored_flags = UNUSED_FLAGS | (N_FLAG | V_FLAG | Z_FLAG if is_decimal else 0)
        actual_status = execute_instruction(consoles, tables, status)
        assert actual_status | ignored_flags == reference.p | ignored_flags, hex(opcode)
        actual = [cpu[name].item() & 0xFFFF for name in (*registers, "cycle")]
        expected = [getattr(reference, name) & 0xFFFF for name in (*registers, "processorCycles")]
        assert (actual, consoles["ram"][0].tolist()) == (expected, ram), hex(opcode)
        test_counts[opcode] += 1
    assert min(test_counts.values()) >= 5


def assemble_store(address, value):
    return [OPCODES["LDA", "IMMEDIATE"], value, OPCODES["STA", "ZERO_PAGE"], address]


def assemble_delay(cycle_count):
    three_cycle_code = [OPCODES["BIT", "ZERO_PAGE"], 0x80] * (cycle_count % 2)
    return three_cycle_code + [OPCODES["NOP", "IMPLIED"]] * (cycle_count // 2 - cycle_count % 2)


def assemble_wsync_loop(line_count):
    body = [OPCODES["STA", "ZERO_PAGE"], reg.WSYNC, OPCODES["DEX", "IMPLIED"]]
    return [OPCODES["LDX", "IMMEDIATE"], line_count, *body, OPCODES["BNE", "IMMEDIATE"], 0xFB]


def assemble_copy_to_ram(address, ram_index):
    load = [OPCODES["LDA", "ABSOLUTE"], address & 0xFF, address >> 8]
    return [*load, OPCODES["STA", "ZERO_PAGE"], 0x80 + ram_index % 128]


def generate_random_rom(rng):
    """Return a ROM that writes random values to the TIA and timer, and copies reads to RAM."""
    registers = [reg.VBLANK, *range(reg.NUSIZ0, reg.RESBL + 1), *range(reg.GRP0, reg.CXCLR + 1)]
    registers += [reg.HMOVE, reg.GRP0, reg.GRP1, reg.CXCLR] * 2
    code = assemble_store(reg.VSYNC, 2) + assemble_wsync_loop(3)
    code += assemble_store(reg.VSYNC, 0) + assemble_wsync_loop(20)
    for line in range(120):
        for register in rng.choice(registers, 3).tolist():
            value = int(rng.integers(256))
            is_disabled = register in (reg.VBLANK, reg.RESMP0, reg.RESMP1) and rng.random() < 0.8
            code += assemble_delay(int(rng.integers(2, 9)) if line % 2 else 0)
            code += assemble_store(register, value & ~reg.ENABLE if is_disabled else value)
        if line % 16 == 0:
            code += [OPCODES["STA", "ABSOLUTE"], 0x94 + int(rng.integers(3)), 0x02]
        read_address = int(rng.choice([*range(16), 0x284, 0x284, 0x284, 0x285]))
        code += assemble_copy_to_ram(read_address, line)
        code += assemble_wsync_loop(1 + line % 2) if line % 3 == 0 or line > 30 else []
    code += [*assemble_wsync_loop(54), OPCODES["JMP", "ABSOLUTE"], 0x00, 0xF0]
    return bytes(code).ljust(4092, b"\0") + b"\0\xf0\0\xf0"


@pytest.mark.parametrize("rom_count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_pixels_collisions_and_timer_match_ale_on_random_roms(rom_count, tmp_path, monkeypatch):
    rom_path = tmp_path / "fishing_derby.bin"  # ale-py loads only ROMs with a supported file name
    monkeypatch.setattr(roms, "get_rom_path", lambda game: rom_path)
    rng = np.random.default_rng(0)
    for _ in range(rom_count):
        rom_path.write_bytes(generate_random_rom(rng))
        env, reference = (
            gymnasium.make(f"{namespace}/FishingDerby-v5", frameskip=1).unwrapped
            for namespace in ("asyncrl:asyncrl", "ALE")
        )
        actual, expected = env.reset(seed=0)[0], reference.reset(seed=0)[0]
        assert len(np.unique(expected)) > 20
        np.testing.assert_array_equal(env.ale.getRAM(), reference.ale.getRAM())
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("implementation", ["portable", "simd"])
def test_pixel_ops_match_numpy(implementation):
    if implementation == "simd":  # a call from compiled code resolves to the CPU override
        fill_pixels = numba.njit(lambda *args: pixel_ops.fill_pixels(*args))
        max_pool_lines = numba.njit(lambda *args: pixel_ops.max_pool_lines(*args))
    else:
        fill_pixels = numba.njit(pixel_ops.fill_pixels)
        max_pool_lines = numba.njit(pixel_ops.max_pool_lines)
    rng = np.random.default_rng(0)
    for density in 0, 0.03, 0.5, 1:
        a, b, initial = rng.choice(np.array([0, 7, 130, 255], np.uint8), (3, WIDTH))
        is_selected, line = rng.random(WIDTH) < density, a.copy()
        fill_pixels(line.view(np.int64), tuple(pack_masks(is_selected)), 200)
        np.testing.assert_array_equal(line, np.where(is_selected, 200, a))
        for accumulate in False, True:
            pooled = initial.copy()
            changed = max_pool_lines(pooled, a.view(np.int64), b.view(np.int64), accumulate)
            np.testing.assert_array_equal(pooled, np.max([a, b, initial * accumulate], 0))
            np.testing.assert_array_equal(changed, pack_masks(pooled != initial))
