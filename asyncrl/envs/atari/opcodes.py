"""The operation, addressing mode, length and cycle count of each documented 6502 opcode.

Kernels select groups of `Op` and `Mode` members with range comparisons, so their order matters.
"""

from enum import IntEnum

import numpy as np

Op = IntEnum(
    "Op",
    "LDA LDX LDY ORA AND EOR ADC SBC CMP CPX CPY BIT "  # read
    "ASL ROL LSR ROR INC DEC "  # read-modify-write
    "STA STX STY "  # write
    "BPL BMI BVC BVS BCC BCS BNE BEQ "  # branch
    "JMP JSR RTS BRK RTI PHA PHP PLA PLP "  # jump and stack
    "TAX TAY TXA TYA TSX TXS INX INY DEX DEY CLC SEC CLV CLI SEI CLD SED NOP",  # register
)
# IMPLIED includes accumulator addressing, and IMMEDIATE includes relative addressing.
Mode = IntEnum(
    "Mode",
    "IMPLIED IMMEDIATE ZERO_PAGE ZERO_PAGE_X ZERO_PAGE_Y INDIRECT_X INDIRECT_Y "
    "ABSOLUTE ABSOLUTE_X ABSOLUTE_Y INDIRECT",
    start=0,
)

# One column per `Mode`, in order.
_OPCODE_TABLE = """
    LDA  --  A9  A5  B5  --  A1  B1  AD  BD  B9
    LDX  --  A2  A6  --  B6  --  --  AE  --  BE
    LDY  --  A0  A4  B4  --  --  --  AC  BC
    ORA  --  09  05  15  --  01  11  0D  1D  19
    AND  --  29  25  35  --  21  31  2D  3D  39
    EOR  --  49  45  55  --  41  51  4D  5D  59
    ADC  --  69  65  75  --  61  71  6D  7D  79
    SBC  --  E9  E5  F5  --  E1  F1  ED  FD  F9
    CMP  --  C9  C5  D5  --  C1  D1  CD  DD  D9
    CPX  --  E0  E4  --  --  --  --  EC
    CPY  --  C0  C4  --  --  --  --  CC
    BIT  --  --  24  --  --  --  --  2C
    ASL  0A  --  06  16  --  --  --  0E  1E
    ROL  2A  --  26  36  --  --  --  2E  3E
    LSR  4A  --  46  56  --  --  --  4E  5E
    ROR  6A  --  66  76  --  --  --  6E  7E
    INC  --  --  E6  F6  --  --  --  EE  FE
    DEC  --  --  C6  D6  --  --  --  CE  DE
    STA  --  --  85  95  --  81  91  8D  9D  99
    STX  --  --  86  --  96  --  --  8E
    STY  --  --  84  94  --  --  --  8C
    JMP  --  --  --  --  --  --  --  4C  --  --  6C
    JSR  --  --  --  --  --  --  --  20
    BPL  --  10;  BMI  --  30;  BVC  --  50;  BVS  --  70
    BCC  --  90;  BCS  --  B0;  BNE  --  D0;  BEQ  --  F0
    RTS  60;  BRK  00;  RTI  40;  PHA  48;  PHP  08;  PLA  68;  PLP  28
    TAX  AA;  TAY  A8;  TXA  8A;  TYA  98;  TSX  BA;  TXS  9A;  INX  E8;  INY  C8;  DEX  CA
    DEY  88;  CLC  18;  SEC  38;  CLV  B8;  CLI  58;  SEI  78;  CLD  D8;  SED  F8;  NOP  EA
"""
_READ_CYCLES = 2, 2, 3, 4, 4, 6, 5, 4, 4, 4, 5  # indexed by `Mode`
_STACK_CYCLES = {"JSR": 6, "RTS": 6, "RTI": 6, "BRK": 7, "PHA": 3, "PHP": 3, "PLA": 4, "PLP": 4}


def _count_cycles(op: Op, mode: Mode) -> int:
    """Return the base cycle count, without penalties for taken branches and page-crossing reads."""
    if op == Op.JMP:
        return 3 if mode == Mode.ABSOLUTE else 5
    is_write = Op.ASL <= op <= Op.STY and mode != Mode.IMPLIED
    index_penalty = is_write and mode in (Mode.ABSOLUTE_X, Mode.ABSOLUTE_Y, Mode.INDIRECT_Y)
    is_read_modify_write = is_write and op <= Op.DEC
    return _STACK_CYCLES.get(op.name, _READ_CYCLES[mode] + index_penalty + 2 * is_read_modify_write)


DOCUMENTED_OPCODES = {
    int(opcode, 16): (Op[name], Mode(column))
    for name, *opcodes in map(str.split, _OPCODE_TABLE.strip().replace(";", "\n").splitlines())
    for column, opcode in enumerate(opcodes)
    if opcode != "--"
}
# Undocumented opcodes execute as NOP. No game in `games.toml` has been observed to use one.
_INSTRUCTIONS = [DOCUMENTED_OPCODES.get(opcode, (Op.NOP, Mode.IMPLIED)) for opcode in range(256)]

OPS = np.array([op for op, _ in _INSTRUCTIONS], np.int8)
MODES = np.array([mode for _, mode in _INSTRUCTIONS], np.int8)
CYCLES = np.array([_count_cycles(op, mode) for op, mode in _INSTRUCTIONS], np.int8)
LENGTHS = (1 + (MODES >= Mode.IMMEDIATE) + (MODES >= Mode.ABSOLUTE)).astype(np.int8)
