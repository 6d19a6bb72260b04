from functools import partial

import pytest
import torch
from torch.testing import assert_close

from asyncrl.models.rnn import GRU, LSTM
from asyncrl.utils.torch_setup import has_native_bf16

parametrize_cores = pytest.mark.parametrize("cls", [LSTM, GRU])


def unroll_stepwise(core, inputs, state, not_done):
    outputs = []
    for step_inputs, mask in zip(inputs, not_done, strict=True):
        output, state = core.step(step_inputs, state * mask[:, None])
        outputs.append(output)
    return torch.stack(outputs)


@parametrize_cores
@pytest.mark.parametrize("reset_rate", [0, 0.02, 0.3, 1])
def test_unroll_matches_stepwise_outputs_and_gradients(device, cls, reset_rate):
    core = cls(11, 16).to(device)
    core.bias.data.normal_()
    inputs = torch.randn(32, 64, 11, device=device, requires_grad=True)
    state = torch.randn(64, core.state_size, device=device)
    not_done = torch.rand(32, 64, device=device) >= reset_rate
    weights = torch.randn(32, 64, 16, device=device)
    results = []
    for unroll in core.unroll, partial(unroll_stepwise, core):
        outputs = unroll(inputs, state, not_done)
        gradients = torch.autograd.grad((outputs * weights).sum(), [inputs, *core.parameters()])
        results.append([outputs, *gradients])
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("cls", "reference_cls"), [(LSTM, torch.nn.LSTMCell), (GRU, torch.nn.GRUCell)]
)
def test_step_matches_torch_cell(cls, reference_cls):
    core, reference = cls(5, 7), reference_cls(5, 7)
    core.input_weight, core.hidden_weight = reference.weight_ih, reference.weight_hh
    core.bias = reference.bias_ih
    reference.bias_hh.data.zero_()
    inputs, state = torch.randn(3, 5), torch.randn(3, core.state_size)
    expected = reference(inputs, state.chunk(2, 1) if cls is LSTM else state)
    assert_close(core.step(inputs, state)[1], torch.cat(expected, 1) if cls is LSTM else expected)


@parametrize_cores
@pytest.mark.parametrize("reset_step", [0, 3, 7])
def test_unroll_reset_zeroes_state_and_gradients_of_only_its_sequence(device, cls, reset_step):
    core = cls(5, 8).to(device)
    inputs = torch.randn(8, 3, 5, device=device, requires_grad=True)
    state = torch.randn(3, core.state_size, device=device, requires_grad=True)
    no_resets = torch.ones(8, 3, dtype=torch.bool, device=device)
    not_done = no_resets.clone()
    not_done[reset_step, 1] = False
    outputs = core.unroll(inputs, state, not_done)

    expected = core.unroll(inputs[reset_step:], torch.zeros_like(state), no_resets[reset_step:])
    assert_close(outputs[reset_step:, 1], expected[:, 1])
    assert_close(outputs[:, ::2], core.unroll(inputs, state, no_resets)[:, ::2])
    input_grad, state_grad = torch.autograd.grad(outputs[reset_step:, 1].sum(), [inputs, state])
    assert not input_grad[:reset_step].any()
    assert not state_grad.any()
    assert input_grad[reset_step:, 1].all()


@pytest.mark.skipif(not has_native_bf16("cpu"), reason="needs a CPU with bf16")
def test_bf16_lstm_accumulates_cell_state_in_fp32():
    core = LSTM(2, 2).bfloat16()
    for weight in core.input_weight, core.hidden_weight:
        weight.data.zero_()
    # All gates are open, and each step adds 0.001 to a cell at 1, where bf16's spacing is 0.008.
    core.bias.data = torch.tensor([30, 30, 0.001, 30]).repeat_interleave(2).bfloat16()
    state, not_done = torch.ones(1, 4), torch.ones(200, 1, dtype=torch.bool)
    for unroll in core.unroll, partial(unroll_stepwise, core):
        last_output = unroll(torch.zeros(200, 1, 2), state, not_done)[-1]
        assert_close(last_output, torch.full((1, 2), 1.2).tanh(), atol=0.005, rtol=0)
