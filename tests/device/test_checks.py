"""The emulated GPU and the fake CUDA tensors detect planted faults."""

import pytest
import torch
from device.emulator import CaptureError, MixedDeviceError
from device.fake_tensors import run_on_fake_tensors
from device.toy_modules import SYNCING_FUNCTIONS
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
)

from asyncrl.models.rnn import LSTM

pytestmark = pytest.mark.usefixtures("emulated_gpu")


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, function()
    finally:
        graph.capture_end()


def test_device_follows_factories_operators_and_copies():
    host = torch.ones(2)
    device = host.to("cuda")
    for tensor in device, device[1:] * 2, device.new_tensor([1]), host.to(device), host.cuda():
        assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cuda", True, False)
    for tensor in host, device.cpu(), device.to(host), host.copy_(device):
        assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cpu", False, True)
    assert all(weight.is_cuda for weight in LSTM(2, 2).to("cuda").parameters())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
    ],
)
def test_emulator_rejects_mixed_devices(function):
    with pytest.raises(MixedDeviceError):
        function(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SYNCING_FUNCTIONS)
def test_capture_rejects_synchronization(name, grad_mode):
    values = torch.ones(3, device="cuda")
    with grad_mode(), pytest.raises(CaptureError):
        capture_graph(lambda: SYNCING_FUNCTIONS[name](values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "error_class", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "device"),
        (SYNCING_FUNCTIONS["item"], DataDependentOutputException, "_local_scalar_dense"),
        (SYNCING_FUNCTIONS["nonzero"], DynamicOutputShapeException, "nonzero"),
    ],
)
def test_fake_tensors_reject_faults(function, error_class, message):
    with pytest.raises(error_class, match=message):
        run_on_fake_tensors(function, torch.ones(3, device="cuda"))


def test_capture_has_no_effect_and_each_replay_draws_new_numbers():
    total, generator_state = torch.zeros(3, device="cuda"), torch.get_rng_state()
    graph, _ = capture_graph(lambda: total.add_(torch.rand_like(total)))
    assert not total.any()
    assert torch.equal(torch.get_rng_state(), generator_state)
    graph.replay()
    graph.replay()
    torch.set_rng_state(generator_state)
    assert torch.equal(total.cpu(), torch.rand(3) + torch.rand(3))


def test_replay_uses_stale_python_number():
    values, scale = torch.ones(1, device="cuda"), 2
    graph, output = capture_graph(lambda: values * scale)
    scale = 3
    values.fill_(10)
    graph.replay()
    assert output.item() == 20


@pytest.mark.parametrize("assigns_data", [False, True])
def test_replay_ignores_rebound_tensor(assigns_data):
    values = torch.ones(1, device="cuda")
    graph, output = capture_graph(lambda: values * 2)
    if assigns_data:
        values.data = values + 10
    else:
        values = values + 10
    graph.replay()
    assert output.item() == 2
