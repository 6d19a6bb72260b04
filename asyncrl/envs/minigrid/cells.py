"""The one-byte encoding of a grid cell as `type | color`: `KEY | YELLOW` is a yellow key."""

import numpy as np

COLOR_COUNT = 6
RED, GREEN, BLUE, PURPLE, YELLOW, GRAY = range(COLOR_COUNT)

COLOR_MASK = 0b0000_0111
TYPE_MASK = 0b0111_1000

# Types with the same behavior are contiguous, so that one comparison tests a property.
UNSEEN = 0 << 3
EMPTY = 1 << 3
GOAL = 2 << 3
LAVA = 3 << 3
OPEN_DOOR = 4 << 3
KEY = 5 << 3
BALL = 6 << 3
BOX = 7 << 3
WALL = 8 << 3
CLOSED_DOOR = 9 << 3
LOCKED_DOOR = 10 << 3

MIN_SOLID = KEY  # this and higher types block movement
MIN_OPAQUE = WALL  # this and higher types also block the view; lower solid types can be carried


def build_encoding_table() -> np.ndarray:
    """Return the [TYPE_MASK, 3] table from a cell value to MiniGrid's (object, color, state)."""
    table = np.zeros((TYPE_MASK, 3), np.uint8)
    table[EMPTY] = 1, 0, 0
    table[WALL] = 2, GRAY, 0
    table[GOAL] = 8, GREEN, 0
    table[LAVA] = 9, RED, 0
    for color in range(COLOR_COUNT):
        table[OPEN_DOOR | color] = 4, color, 0
        table[CLOSED_DOOR | color] = 4, color, 1
        table[LOCKED_DOOR | color] = 4, color, 2
        table[KEY | color] = 5, color, 0
        table[BALL | color] = 6, color, 0
        table[BOX | color] = 7, color, 0
    return table
