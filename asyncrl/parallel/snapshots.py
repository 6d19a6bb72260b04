"""Shared copies of a learner's state, whose tensors may change in number and shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.parallel.weight_store import TensorLayout, copy_tensors
from asyncrl.utils.torch_private import tree_flatten, tree_unflatten


class SnapshotHandle(NamedTuple):
    buffer_index: int
    metadata: Any  # the state, with `...` in place of each tensor
    layout: TensorLayout


class SnapshotBuffers:
    """Two buffers, so that one is valid if a writer dies."""

    def __init__(self) -> None:
        self._buffers = [SharedArrays({}, 0) for _ in range(2)]

    def write(self, state: Any, buffer_index: int) -> SnapshotHandle:
        leaves, structure = tree_flatten(state)
        tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        placeholders = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        metadata = tree_unflatten(placeholders, structure)
        handle = SnapshotHandle(buffer_index, metadata, TensorLayout(tensors))
        if tensors:
            copy_tensors(self._get_views(handle), tensors)
        return handle

    def read(self, handle: SnapshotHandle) -> Any:
        leaves, structure = tree_flatten(handle.metadata)
        views = iter(self._get_views(handle))
        return tree_unflatten([next(views).clone() if x is ... else x for x in leaves], structure)

    def _get_views(self, handle: SnapshotHandle) -> list[Tensor]:
        memory = self._buffers[handle.buffer_index].reserve_bytes(handle.layout.nbytes)
        return handle.layout.create_views(torch.from_numpy(memory))
