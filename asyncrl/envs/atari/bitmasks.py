"""Sets of pixels in one scanline, stored as the bits of three 64-bit words."""

import numpy as np

from asyncrl.envs.atari.state import WIDTH
from asyncrl.envs.kernels.jit import jit_inline

type Mask = tuple[int, int, int]


def pack_masks(pixels: np.ndarray) -> np.ndarray:
    """Pack the [..., WIDTH] booleans `pixels` into [..., 3] int64 masks."""
    padded = np.zeros((*pixels.shape[:-1], 3 * 64), bool)
    padded[..., :WIDTH] = pixels
    return np.packbits(padded, -1, bitorder="little").view(np.int64)


@jit_inline
def load_mask(words: np.ndarray) -> Mask:
    return words[0], words[1], words[2]


@jit_inline
def and_masks(a: Mask, b: Mask) -> Mask:
    return a[0] & b[0], a[1] & b[1], a[2] & b[2]


@jit_inline
def or_masks(a: Mask, b: Mask) -> Mask:
    return a[0] | b[0], a[1] | b[1], a[2] | b[2]


@jit_inline
def xor_masks(a: Mask, b: Mask) -> Mask:
    return a[0] ^ b[0], a[1] ^ b[1], a[2] ^ b[2]


@jit_inline
def is_nonzero(mask: Mask) -> bool:
    return mask[0] | mask[1] | mask[2] != 0
