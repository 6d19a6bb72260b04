"""Versioned weights in shared memory, with one writer and lock-free readers."""

import torch
from torch import Tensor, nn

from asyncrl.parallel.shared_memory import SharedArrays, SharedTensors
from asyncrl.spec import Field
from asyncrl.utils.tensors import synchronize_device
from asyncrl.utils.torch_private import foreach_copy

_ALIGNMENT = 16
_HEADER = dict.fromkeys(["sequence", "version"], Field((), "int64"))


def get_weights(model: nn.Module) -> list[Tensor]:
    return list(model.state_dict().values())


class TensorLayout:
    """Packs tensors with the dtypes and shapes of `template` into one array of `nbytes` bytes."""

    def __init__(self, template: list[Tensor]) -> None:
        self._formats = [(tensor.dtype, tensor.shape, tensor.nbytes) for tensor in template]
        self._sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in template]
        self.nbytes = sum(self._sizes)

    def create_views(self, memory: Tensor) -> list[Tensor]:
        pairs = zip(memory.split(self._sizes), self._formats, strict=True)
        return [raw[:nbytes].view(dtype).view(shape) for raw, (dtype, shape, nbytes) in pairs]


class WeightStore:
    """Stores a list of tensors with the dtypes and shapes of `template`, under a sequence lock.

    The sequence number is odd during a write. A `WeightReader` copies to a private buffer, and uses
    it only if the number was even and did not change.

    Args:
        template: Tensors like those that `publish` will receive.
        device: Where the memory is. By default, the device of `template`.
    """

    def __init__(self, template: list[Tensor], device: torch.device | None = None) -> None:
        self._layout = TensorLayout(template)
        schema, device = {"bytes": Field((), "uint8")}, device or template[0].device
        self._memory = SharedTensors(schema, self._layout.nbytes, device)
        self._header = SharedArrays(_HEADER, 1)

    def publish(self, tensors: list[Tensor], version: int) -> None:
        header = self._header.arrays
        header["sequence"] |= 1
        copy_tensors(self._layout.create_views(self._memory.tensors["bytes"]), tensors)
        header["version"][0] = version
        header["sequence"] += 1


class WeightReader:
    """Keeps `model` up to date with `store`. `version` is -1 until the first successful read."""

    def __init__(self, store: WeightStore, model: nn.Module) -> None:
        self._header, self._shared = store._header.arrays, store._memory.tensors["bytes"]
        self._private = torch.empty_like(self._shared)
        self._targets, self._sources = get_weights(model), store._layout.create_views(self._private)
        self._sequence = 0
        self.version = -1

    def refresh(self) -> None:
        """Load the latest weights into the model, if they are new and no write is in progress."""
        sequence = int(self._header["sequence"][0])
        if sequence == self._sequence or sequence % 2:
            return
        version = int(self._header["version"][0])
        copy_tensors([self._private], [self._shared])
        if self._header["sequence"][0] == sequence:
            copy_tensors(self._targets, self._sources)
            self._sequence, self.version = sequence, version


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    foreach_copy(targets, sources)
    synchronize_device(targets[0].device)
