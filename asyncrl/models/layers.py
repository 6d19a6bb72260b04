"""The base module, and the small layers that encoders and heads are built from."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.config import DeviceConfig
from asyncrl.utils.torch_private import CachedAttributeModule

_MAX_UNSCALED_INPUT_SIZE = 256
_MIN_BF16_INPUT_SIZE = 32


def _with_standard_call(method: Callable[..., Any]) -> Any:
    """Wrap an `nn.Module` method whose effect depends on `nn.Module.__call__`."""

    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        type(self).__call__ = nn.Module.__call__  # type: ignore[method-assign]
        return method(self, *args, **kwargs)

    return wrapper


class FastModule(CachedAttributeModule):
    """A module whose `__call__` is its `forward`, until an instance of its class gets a hook.

    `nn.Module.__call__` adds about 10% to the inference of a small network, so a class uses it only
    from the first hook registration on. Global module hooks do not cause that switch.
    """

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]

    register_forward_hook = _with_standard_call(nn.Module.register_forward_hook)
    register_forward_pre_hook = _with_standard_call(nn.Module.register_forward_pre_hook)
    register_full_backward_hook = _with_standard_call(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _with_standard_call(nn.Module.register_full_backward_pre_hook)


class ScaledLinear(FastModule):
    """A linear layer whose effective learning rate does not grow with `input_size`.

    Adam moves every weight by about the learning rate, so with thousands of inputs one update can
    leave a ReLU unit permanently inactive. The weights of such a layer are stored scaled up, and
    are scaled down in `forward`.
    """

    def __init__(self, input_size: int, output_size: int, gain: float = 2**0.5) -> None:
        super().__init__()
        self._scale = min(1.0, _MAX_UNSCALED_INPUT_SIZE / input_size)
        self.weight = nn.Parameter(torch.empty(output_size, input_size))
        self.bias = nn.Parameter(torch.zeros(output_size))
        nn.init.orthogonal_(self.weight, gain / self._scale)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._scale == 1:
            return F.linear(inputs, self.weight, self.bias)
        return torch.add(self.bias, F.linear(inputs, self.weight), alpha=self._scale)


class InputLinear(ScaledLinear):
    """Maps fp32 inputs to `dtype` outputs. With few inputs it computes in fp32, which is faster."""

    def __init__(self, input_size: int, output_size: int, dtype: torch.dtype) -> None:
        super().__init__(input_size, output_size)
        self._compute_dtype = torch.float32 if input_size < _MIN_BF16_INPUT_SIZE else dtype
        self._output_dtype = dtype
        self.to(self._compute_dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._output_dtype == torch.float32:
            return ScaledLinear.forward(self, inputs)
        return ScaledLinear.forward(self, inputs.to(self._compute_dtype)).to(self._output_dtype)


class OneHot(FastModule):
    """Concatenates the one-hot vectors of elements with `counts` categories that start at `low`."""

    def __init__(self, counts: list[int], low: tuple[float, ...] | int = 0) -> None:
        super().__init__()
        *self.starts, self.size = accumulate(counts, initial=0)
        offsets = torch.tensor(self.starts) - torch.tensor(low, dtype=torch.int64)
        self.offsets = nn.Buffer(offsets, persistent=False)

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Map [N, elements] integer `values` to [N, size]."""
        indices = values.reshape(-1, len(self.starts)) + self.offsets
        return indices.new_zeros(indices.shape[0], self.size, dtype=dtype).scatter_(1, indices, 1)


def get_compute_dtype(config: DeviceConfig) -> torch.dtype:
    return torch.bfloat16 if config.precision == "bf16" else torch.float32
