"""Dispatch modes that inspect and record the ATen operators of an emulated GPU."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING_OPERATORS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class SyncDetector(TorchDispatchMode):
    """Reports to `gpu` each operator whose result or shape the host must read from the device."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing it takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self._gpu.is_device_call:
            return operator(*args, **kwargs)
        composite_key = torch.DispatchKey.CompositeImplicitAutograd
        if operator.has_kernel_for_dispatch_key(composite_key) and _is_native(operator):
            with self:  # inference mode does not decompose them
                return operator._op_dk(composite_key, *args, **kwargs)
        if _is_data_dependent(operator, args):
            self._gpu.report_sync(str(operator))
        return self.run_operator(operator, args, kwargs)

    def run_operator(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class OperatorRecorder(SyncDetector):
    """Records operators with their addresses and Python arguments, as a CUDA graph does.

    The operators run while they are recorded, to allocate their outputs. On exit, their effects on
    existing tensors and on the generator are undone.
    """

    def __init__(self, gpu):
        super().__init__(gpu)
        self._calls, self._original_bytes = [], {}
        self._generator_state = torch.get_rng_state()

    def run_operator(self, operator, args, kwargs):
        if torch.Tag.inplace_view in operator.tags:  # changes only metadata, on the host
            return operator(*args, **kwargs)
        mutated_storages = [t.untyped_storage() for t in _list_mutated(operator, args, kwargs)]
        for storage in mutated_storages:
            if storage not in self._original_bytes:
                self._original_bytes[storage] = storage.clone()
        result = operator(*args, **kwargs)
        input_storages = {tensor.untyped_storage() for tensor in list_tensors((args, kwargs))}
        outputs = dict(enumerate(list_tensors(result)))
        outputs = {i: t for i, t in outputs.items() if t.untyped_storage() not in input_storages}
        if mutated_storages or outputs:  # a view launches no kernel
            # An alias keeps the address, even if the tensor's `data` is assigned later.
            aliases = tree_map_only(Tensor, aten.alias.default, (args, kwargs, outputs))
            self._calls.append((operator, *aliases))
        return result

    def undo_effects(self):
        for storage, original in self._original_bytes.items():
            storage.copy_(original)
        self._original_bytes.clear()
        torch.set_rng_state(self._generator_state)

    def replay_operators(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for operator, args, kwargs, outputs in self._calls:
                results = list_tensors(operator(*args, **kwargs))
                for index, output in outputs.items():
                    output.copy_(results[index])


def _is_native(operator):
    """Return False if the composite kernel is only a decomposition that Python has registered."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), "CompositeImplicitAutograd"
    )


def _is_data_dependent(operator, args):
    if operator.overloadpacket in _INDEXING_OPERATORS:
        return any(index.dtype in (torch.bool, torch.uint8) for index in list_tensors(args[1]))
    return not _DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


def _list_mutated(operator, args, kwargs):
    parameters = operator._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return list_tensors([values.get(p.name) for p in parameters if p.is_write])
