"""A sum tree, which samples leaves in proportion to their weights.

It is an array in which node i is the sum of nodes 2i and 2i + 1. Its second half is the leaves.
Element 0 counts the leaves with a positive weight.
"""

from typing import Any

import numpy as np

from asyncrl.utils.numba_cache import njit_cached

MAX_BYTES_PER_LEAF = 32


def create_tree(leaf_count: int) -> np.ndarray:
    return np.zeros(2 << (leaf_count - 1).bit_length())


def get_mean_weight(tree: np.ndarray) -> float:
    """Return the mean of the positive weights."""
    return tree[1] / tree[0]


@njit_cached()
def set_leaves(tree: Any, indices: Any, weights: Any) -> None:
    """Set the leaves at [N] `indices`. Sums are recomputed, so no rounding error accumulates."""
    for i in range(len(indices)):
        node = len(tree) // 2 + indices[i]
        tree[0] += int(weights[i] > 0) - int(tree[node] > 0)
        tree[node] = weights[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@njit_cached()
def sample_leaves(tree: Any, uniforms: Any) -> Any:
    """Map [N] `uniforms` to [N] leaf indices, one from each of N strata of equal weight."""
    indices = np.empty(len(uniforms), np.int64)
    for i in range(len(uniforms)):
        node, mass = 1, (i + uniforms[i]) / len(uniforms) * tree[1]
        while node < len(tree) // 2:
            node *= 2
            if mass >= tree[node] and tree[node + 1] > 0:  # rounding must not select a zero weight
                mass -= tree[node]
                node += 1
        indices[i] = node - len(tree) // 2
    return indices
