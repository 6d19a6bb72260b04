"""The TIA's registers and timing, by the names in Atari's programming guide."""

from __future__ import annotations

# fmt: off
(
    VSYNC, VBLANK, WSYNC, RSYNC, NUSIZ0, NUSIZ1, COLUP0, COLUP1,
    COLUPF, COLUBK, CTRLPF, REFP0, REFP1, PF0, PF1, PF2,
    RESP0, RESP1, RESM0, RESM1, RESBL, AUDC0, AUDC1, AUDF0,
    AUDF1, AUDV0, AUDV1, GRP0, GRP1, ENAM0, ENAM1, ENABL,
    HMP0, HMP1, HMM0, HMM1, HMBL, VDELP0, VDELP1, VDELBL,
    RESMP0, RESMP1, HMOVE, HMCLR, CXCLR,
) = range(45)
# fmt: on
INPT0, INPT4, INPT5 = 8, 12, 13  # reads below these are of collisions

ON = 0x02  # of VSYNC, VBLANK, ENAM0, ENAM1, ENABL, RESMP0 and RESMP1
GROUND_PADDLES = 0x80  # of VBLANK
MIRROR, SCORE_COLOURS, PLAYFIELD_IN_FRONT = 0x01, 0x02, 0x04  # of CTRLPF

CLOCKS_PER_CYCLE = 3
LINE_CYCLES = 76
LINE = LINE_CYCLES * CLOCKS_PER_CYCLE
HBLANK = 68  # clocks before a line's first pixel
