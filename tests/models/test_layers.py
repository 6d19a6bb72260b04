import pytest
import torch

from asyncrl.models.layers import OneHot, ScaledLinear


@pytest.mark.parametrize(
    "method",
    [
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_full_backward_hook",
        "register_full_backward_pre_hook",
    ],
)
def test_fast_module_calls_hook_on_one_instance_until_removed(method):
    class Linear(ScaledLinear):
        """A new class, none of whose instances has had a hook."""

    first, second, calls = Linear(2, 2), Linear(2, 2), []
    inputs = torch.ones(1, 2, requires_grad=True)
    with getattr(first, method)(lambda module, *_: calls.append(module)):
        second(first(inputs)).sum().backward()
    second(first(inputs)).sum().backward()
    assert calls == [first]


def test_fast_module_invalidates_cached_buffers_when_its_parent_moves():
    layer = OneHot([2, 3])
    assert layer.offsets.is_cpu
    torch.nn.ModuleList([layer]).to("meta")
    assert layer.offsets.is_meta
