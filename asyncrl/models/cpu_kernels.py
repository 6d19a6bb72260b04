"""Numba kernels for the encoders on the CPU. Import this module lazily: Numba is slow to import.

The image kernels crop, normalize and convert uint8 to bf16 in one pass; torch needs two slow ones.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from asyncrl.models.normalizer import RunningMeanStd
from asyncrl.utils.numba_cache import njit_cached


def convert_to_bf16(
    images: Tensor, height: int, width: int, normalizer: RunningMeanStd | None
) -> Tensor:
    """Return the top left `height` x `width` pixels of [N, H, W, C] uint8 `images` in bf16.

    They are standardized by `normalizer`, of size H * W * C. If it is None, 128 is subtracted.
    """
    batch_size, input_height, _, channels = images.shape
    pixels = images.flatten(2).numpy()
    result = torch.empty(batch_size, height, width * channels, dtype=torch.int16)
    if normalizer is None:
        _center_pixels(pixels, result.numpy())
    else:
        scale = normalizer.scale.view(input_height, -1).numpy()
        shift = normalizer.shift.view(input_height, -1).numpy()
        _standardize_pixels(pixels, scale, shift, np.float32(normalizer.clip), result.numpy())
    return result.view(torch.bfloat16).view(batch_size, height, width, channels)


def sum_embeddings(table: Tensor, codes: np.ndarray, low: np.ndarray, starts: np.ndarray) -> Tensor:
    """Sum the rows `starts + codes - low` of `table`, over the elements where `codes > low`.

    Args:
        table: [categories, size] embeddings, for which the result is differentiable.
        codes: [N, elements] integer observations.
        low: [elements] lowest code of each element.
        starts: [elements] first row of each element.

    Returns:
        [N, size] sums.
    """
    if torch.is_grad_enabled():
        return _SumEmbeddings.apply(table, codes, low, starts)
    sums = torch.zeros(len(codes), table.shape[1])  # aligned for SIMD, unlike np.zeros
    _accumulate_rows(codes, low, starts, table.detach().numpy(), sums.numpy(), False)
    return sums


class _SumEmbeddings(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, *index_arrays: np.ndarray) -> Tensor:
        ctx.index_arrays, ctx.table_shape = index_arrays, table.shape
        return sum_embeddings(table, *index_arrays)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        table_grad, sums_grad = torch.zeros(ctx.table_shape), output_grads[0].contiguous()
        _accumulate_rows(*ctx.index_arrays, table_grad.numpy(), sums_grad.numpy(), True)
        return table_grad, None, None, None


@njit_cached()
def _center_pixels(images: Any, result: Any) -> None:
    batch_size, height, row_length = result.shape
    for image in range(batch_size):
        for row in range(height):
            for i in range(row_length):
                centered = np.float32(images[image, row, i]) - np.float32(128)
                # bf16 is the upper half of an fp32, and represents these integers exactly.
                result[image, row, i] = np.float32(centered).view(np.int32) >> 16


@njit_cached(fastmath=True)
def _standardize_pixels(images: Any, scale: Any, shift: Any, clip: Any, result: Any) -> None:
    batch_size, height, row_length = result.shape
    for image in range(batch_size):
        for row in range(height):
            for i in range(row_length):
                value = np.float32(images[image, row, i]) * scale[row, i] + shift[row, i]
                value = min(max(value, -clip), clip)
                result[image, row, i] = (np.float32(value).view(np.int32) + 0x8000) >> 16  # rounded


@njit_cached()
def _accumulate_rows(
    codes: Any, low: Any, starts: Any, table: Any, sums: Any, is_backward: bool
) -> None:
    """Add each sample's rows of `table` to its row of `sums`, or the reverse if `is_backward`."""
    row_indices = np.empty(len(low), np.uint32)
    for sample in range(len(codes)):
        row_count = np.uint32(0)
        for element in range(len(low)):  # branchless, as a branch would often be mispredicted
            category = np.int64(codes[sample, element]) - low[element]
            row_indices[row_count] = starts[element] + category
            row_count += np.uint32(category > 0)
        if is_backward:
            for index in range(row_count):
                _add_row(table[row_indices[index]], sums[sample])
        else:
            _add_rows(sums[sample], table, row_indices[:row_count])


@numba.njit(inline="always")
def _add_row(target: Any, source: Any) -> None:
    for column in range(len(target)):
        target[column] += source[column]


@numba.njit(inline="always")
def _add_rows(target: Any, table: Any, row_indices: Any) -> None:
    """Add four rows at a time, because loading and storing `target` dominates the cost."""
    unrolled_count = len(row_indices) - len(row_indices) % 4
    for i in range(0, unrolled_count, 4):
        a, b, c, d = row_indices[i], row_indices[i + 1], row_indices[i + 2], row_indices[i + 3]
        for j in range(len(target)):
            target[j] += table[a, j] + table[b, j] + table[c, j] + table[d, j]
    for i in range(unrolled_count, len(row_indices)):
        _add_row(target, table[row_indices[i]])
