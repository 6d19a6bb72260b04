"""Recurrent cores. Their state is fp32, whatever the dtype of their weights."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.utils.torch_private import fused_lstm_cell

type State = tuple[Tensor, ...]

_CLOSED_GATE_LOGIT = -1e4  # its sigmoid is exactly 0, and so is the gradient


class Core(nn.Module, ABC):
    """A recurrent layer whose state concatenates `state_count` vectors of `size`."""

    gate_count: int
    state_count: int

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, size * self.state_count
        self.input_weight = nn.Parameter(torch.empty(self.gate_count * size, input_size))
        self.hidden_weight = nn.Parameter(torch.empty(self.gate_count * size, size))
        self.bias = nn.Parameter(torch.zeros(self.gate_count * size))
        for weight in (self.input_weight, self.hidden_weight):
            nn.init.orthogonal_(weight)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [B, size] output and the next [B, state_size] state for [B, ...] `inputs`."""
        states = self._apply_cell(self._project_inputs(inputs), self._split_state(state))
        return states[0], torch.cat(states, 1)

    def unroll(self, inputs: Tensor, state: Tensor, not_done: Tensor) -> Tensor:
        """Return the [T, B, size] outputs for a batch of sequences.

        Args:
            inputs: [T, B, input_size].
            state: The [B, state_size] initial state.
            not_done: [T, B] mask. The state is zeroed before each step where it is 0.
        """
        states, outputs = self._split_state(state), []
        for projected, mask in zip(self._project_inputs(inputs), not_done[..., None], strict=True):
            states = self._apply_cell(projected, tuple(vector * mask for vector in states))
            outputs.append(states[0])
        return torch.stack(outputs)

    def _split_state(self, state: Tensor) -> State:
        return state.split_with_sizes([self.size] * self.state_count, 1)

    def _project_inputs(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.to(self.bias.dtype), self.input_weight, self.bias)

    @abstractmethod
    def _apply_cell(self, projected: Tensor, state: State) -> State:
        """Return the next state, whose first vector is the output."""


class GRU(Core):
    gate_count, state_count = 3, 1

    def _apply_cell(self, projected: Tensor, state: State) -> State:
        (hidden,) = state
        recurrent = F.linear(hidden.to(projected.dtype), self.hidden_weight).float()
        sizes = [2 * self.size, self.size]
        input_gates, input_candidate = projected.float().split(sizes, 1)
        hidden_gates, hidden_candidate = recurrent.split(sizes, 1)
        reset_gate, update_gate = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
        candidate = torch.addcmul(input_candidate, reset_gate, hidden_candidate).tanh()
        return (torch.lerp(candidate, hidden, update_gate),)


class LSTM(Core):
    gate_count, state_count = 4, 2

    def unroll(self, inputs: Tensor, state: Tensor, not_done: Tensor) -> Tensor:
        if inputs.is_cuda:  # a CUDA graph needs shapes that do not depend on the resets
            return super().unroll(inputs, state, not_done)
        inputs, state = inputs.to(self.bias.dtype), state * not_done[0, :, None]
        if not_done[1:].all():
            return self._unroll_fused(inputs, state, self.input_weight)
        # The fused kernel cannot reset its state. So each reset becomes an extra step, in which an
        # extra input closes every gate and thereby zeroes the state.
        length, batch_size, input_size = inputs.shape
        resets = 1 - not_done.long()
        resets[0] = 0
        timesteps = torch.arange(length)[:, None] + resets.cumsum(0)
        padded_length = int(timesteps[-1].max()) + 1
        row_indices = (timesteps * batch_size + torch.arange(batch_size)).flatten()
        # Two extra inputs, because the bf16 kernels need an even input size.
        padded = inputs.new_zeros(padded_length * batch_size, input_size + 2)
        padded[:, -1] = 1
        padded = padded.index_copy(0, row_indices, F.pad(inputs.flatten(0, 1), (0, 2)))
        weight = F.pad(self.input_weight, (0, 2), value=_CLOSED_GATE_LOGIT)
        outputs = self._unroll_fused(padded.view(padded_length, batch_size, -1), state, weight)
        return outputs.flatten(0, 1).index_select(0, row_indices).view(length, batch_size, -1)

    def _apply_cell(self, projected: Tensor, state: State) -> State:
        hidden, cell = state
        if hidden.is_cuda:
            return fused_lstm_cell(projected, F.linear(hidden, self.hidden_weight), cell)[:2]
        gates = torch.addmm(projected, hidden.to(projected.dtype), self.hidden_weight.t()).float()
        sizes = [self.size] * 4
        input_gate, forget_gate, _, output_gate = gates.sigmoid().split_with_sizes(sizes, 1)
        cell_update = _gated_tanh(input_gate, gates.narrow(1, 2 * self.size, self.size))
        cell = torch.addcmul(cell_update, forget_gate, cell)
        return _gated_tanh(output_gate, cell), cell

    def _unroll_fused(self, inputs: Tensor, state: Tensor, input_weight: Tensor) -> Tensor:
        hidden, cell = state[None].chunk(2, 2)
        initial_state = hidden.to(inputs.dtype).contiguous(), cell.contiguous()
        weights = input_weight, self.hidden_weight, self.bias, torch.zeros_like(self.bias)
        outputs, _, _ = torch.lstm(
            inputs, initial_state, weights, has_biases=True, num_layers=1, dropout=0.0, train=True,
            bidirectional=False, batch_first=False,
        )  # fmt: skip
        return outputs.float()


CORE_CLASSES: dict[str, type[Core]] = {"lstm": LSTM, "gru": GRU}


def _gated_tanh(gate: Tensor, values: Tensor) -> Tensor:
    """Return `gate * tanh(values)` by way of the sigmoid, which torch computes 6 times faster."""
    return torch.lerp(-gate, gate, (values + values).sigmoid_())
