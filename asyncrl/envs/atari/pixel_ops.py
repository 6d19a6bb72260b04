"""Operations on whole scanlines: with 64-bit words on a GPU, and with SIMD instructions on a CPU.

A frame buffer line is [WIDTH // 8] int64, with one byte per pixel.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from asyncrl.envs.atari.bitmasks import Mask
from asyncrl.envs.atari.state import WIDTH
from asyncrl.envs.kernels.jit import jit_inline, jit_with_cpu_override

_BYTE_BROADCAST = 0x0101_0101_0101_0101
_MASK_TYPE = types.UniTuple(types.int64, 3)


def _iterate_vectors(context: Any, builder: Any, line_type: Any, line: Any) -> Iterator[Any]:
    """Yield one vector pointer per mask word, to the pixels of `line` that the word covers."""
    data = context.make_array(line_type)(context, builder, line).data
    pixels = builder.bitcast(data, ir.IntType(8).as_pointer())
    for start in range(0, WIDTH, 64):
        vector = ir.VectorType(ir.IntType(8), min(64, WIDTH - start))
        yield builder.bitcast(builder.gep(pixels, [ir.IntType(64)(start)]), vector.as_pointer())


@intrinsic
def _fill_pixels_simd(_: Any, line: Any, mask: Any, color: Any) -> Any:
    def generate_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        for word_index, pointer in enumerate(_iterate_vectors(context, builder, line, args[0])):
            old = builder.load(pointer, align=1)
            size = old.type.count
            bits = builder.trunc(builder.extract_value(args[1], word_index), ir.IntType(size))
            is_selected = builder.bitcast(bits, ir.VectorType(ir.IntType(1), size))
            first = builder.insert_element(old, args[2], ir.IntType(32)(0))
            colors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), size)(None))
            builder.store(builder.select(is_selected, colors, old), pointer, align=1)

    return types.void(line, _MASK_TYPE, types.uint8), generate_ir


@intrinsic
def _max_pool_lines_simd(_: Any, pooled: Any, a: Any, b: Any, accumulate: Any) -> Any:
    def generate_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def emit_max(x: Any, y: Any) -> Any:
            return builder.select(builder.icmp_unsigned(">", x, y), x, y)

        lines = zip((pooled, a, b), args[:3], strict=True)
        words = []
        for pointers in zip(*(_iterate_vectors(context, builder, *x) for x in lines), strict=True):
            old, *inputs = (builder.load(pointer, align=1) for pointer in pointers)
            new = emit_max(emit_max(*inputs), builder.select(args[3], old, old.type(None)))
            builder.store(new, pointers[0], align=1)
            is_changed = builder.icmp_unsigned("!=", new, old)
            bits = builder.bitcast(is_changed, ir.IntType(old.type.count))
            words.append(builder.zext(bits, ir.IntType(64)))
        return context.make_tuple(builder, _MASK_TYPE, words)

    return _MASK_TYPE(pooled, a, b, types.boolean), generate_ir


@jit_inline
def get_pixel(line: np.ndarray, x: int) -> int:
    return line[x >> 3] >> 8 * (x & 7) & 0xFF


@jit_with_cpu_override(_fill_pixels_simd)
def fill_pixels(line: np.ndarray, mask: Mask, color: int) -> None:
    """Set the pixels of the frame buffer line `line` that `mask` selects to the byte `color`."""
    for word, index in (mask[0], 0), (mask[1], 8), (mask[2], 16):
        while word:
            byte_mask = (_expand_bits(word & 15) | _expand_bits(word >> 4 & 15) << 32) * 0xFF
            line[index] ^= (line[index] ^ color * _BYTE_BROADCAST) & byte_mask
            word, index = word >> 8 & (1 << 56) - 1, index + 1


@jit_with_cpu_override(_max_pool_lines_simd)
def max_pool_lines(pooled: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool) -> Mask:
    """Store the pixelwise maximum of the frame buffer lines `a` and `b` in `pooled`.

    Args:
        pooled: [WIDTH] uint8 output.
        accumulate: Whether the maximum includes the current contents of `pooled`.

    Returns:
        The mask of the pixels of `pooled` that changed.
    """
    return (
        _pool_word(pooled, a, b, accumulate, 0),
        _pool_word(pooled, a, b, accumulate, 64),
        _pool_word(pooled, a, b, accumulate, 128),
    )


@jit_inline
def _expand_bits(nibble: int) -> int:
    """Expand each of the 4 bits of `nibble` to a byte of 0 or 1."""
    return nibble * 0x0020_4081 & 0x0101_0101


@jit_inline
def _pool_word(pooled: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool, x0: int) -> int:
    """Max-pool the pixels of the mask word that begins at pixel `x0`, and return that word."""
    changed_bits = 0
    for x in range(x0, min(x0 + 64, WIDTH)):
        value = max(get_pixel(a, x), get_pixel(b, x), pooled[x] & 0xFF if accumulate else 0)
        if value != pooled[x]:
            pooled[x] = value
            changed_bits |= 1 << x - x0
    return changed_bits
