"""All uses of private torch APIs. pyproject.toml bounds the torch version because of them.

Each has no public equivalent, or one that is measurably slower on the hot path.
"""

from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "CachedAttributeModule", "TreeSpec", "foreach_copy", "fused_adam", "fused_lstm_cell",
    "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten",
]  # fmt: skip

foreach_copy = torch._foreach_copy_  # one call, and on a GPU one kernel, for a list of copies
fused_adam = torch._fused_adam_  # takes a flat gradient and its clipping factor on the device
fused_lstm_cell = torch.ops.aten._thnn_fused_lstm_cell  # accepts inputs projected for all steps


class CachedAttributeModule(nn.Module):
    """Caches parameters, buffers and submodules as instance attributes on first access.

    Without the cache, `nn.Module.__getattr__` adds about 5% to a small network's inference.
    Update buffers only in place, since an assignment does not invalidate the cache.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if not torch.compiler.is_exporting():  # export substitutes fake tensors
            vars(self)[name] = value
        return value

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Invalidate the cache, because a change of device or dtype replaces buffers."""
        for name in [*self._parameters, *self._buffers]:
            vars(self).pop(name, None)
        return super()._apply(*args, **kwargs)
