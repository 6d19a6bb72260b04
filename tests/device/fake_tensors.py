"""Runs code from the emulated GPU on torch's fake CUDA tensors, which have no values.

Here torch's own rules for devices, dtypes and shapes apply, also to operators without a CPU kernel.
"""

import torch
from device.emulator import is_on_device
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from asyncrl.utils.torch_private import fused_adam


class _FakeCudaMode(TorchFunctionMode):
    """Substitutes a fake CUDA tensor for each emulated one, which therefore stays unchanged."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        fake_args, kwargs = tree_map_only(Tensor, _convert_to_fake, (args, kwargs or {}))
        if function is torch.autograd.grad:  # the backward pass needs a CUDA context
            return tuple(torch.empty_like(parameter) for parameter in fake_args[1])
        if function is fused_adam:  # its overload for a tensor `lr` has no fake kernel
            assert kwargs["lr"].is_cuda
            kwargs["lr"] = 0.0
        result = function(*fake_args, **kwargs)
        is_in_place = function.__name__.endswith("_") and args and result is fake_args[0]
        return args[0] if is_in_place else result  # `self.x += 1` must not store a fake tensor


def run_on_fake_tensors(function, *arguments):
    """Call `function` inside `emulate_gpu`, without any effect on tensors."""
    with _pop_mode_temporarily(), FakeTensorMode(allow_non_fake_inputs=True), _FakeCudaMode():
        function(*arguments)


def _convert_to_fake(tensor):
    if isinstance(tensor, FakeTensor) or not is_on_device(tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
