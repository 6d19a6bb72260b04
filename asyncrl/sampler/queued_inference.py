"""Inference for envs on the actor's device, which queues a rollout without reading its results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.sampler.batched_inference import BlockIndices, DeviceInference
from asyncrl.spec import FINAL_PREFIX, TRUNCATED
from asyncrl.utils.cuda_graph import CudaGraphFunction


class QueuedInference(DeviceInference):
    """Serves one slot and one group of B single-agent envs.

    The host does not know which steps truncate an episode, and evaluating final observations after
    every step would double the inference. So each step only saves the inputs, and `finish_rollout`
    evaluates every env's first truncation as one batch, then every env's second, and so on. That
    is exact, because the weights are constant during a rollout, and it takes one batch unless
    episodes are shorter than the rollout. Row i of each batch is still env i, as populations need.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cached_indices: dict[BlockIndices, Tensor] = {}
        self._env_indices = torch.arange(self._layout.env_count, device=self._device)
        self._final_inputs = self._layout.get_views(self._buffers["step"], 0) | {
            name.removeprefix(FINAL_PREFIX): tensor
            for name, tensor in self._buffers["final_step"].items()
        }
        timestep_count = self._layout.rollout_length + 1 if self.records_final_observations else 0
        self._saved_inputs = {
            name: tensor.new_zeros(timestep_count, *tensor.shape)
            for name, tensor in self._final_inputs.items()
        }
        self._saved_graph = CudaGraphFunction(self._evaluate_saved_inputs, self._device)

    def evaluate_final_observations(self, blocks: Sequence[BlockIndices]) -> None:
        """Save the inputs for `finish_rollout`. Call it after every step."""
        ((_, timestep, _),) = blocks
        for name, tensor in self._final_inputs.items():
            self._saved_inputs[name][timestep].copy_(tensor)

    def finish_rollout(self) -> None:
        """Record the `final_` fields. It synchronizes once, after queuing the first batch."""
        if not self.records_final_observations:
            return
        is_truncated = (self._saved_inputs["done_flags"][1:] == TRUNCATED).int()
        # [T, B]: each env's truncated timesteps, then the others, whose results are never used.
        timesteps = is_truncated.argsort(dim=0, descending=True, stable=True) + 1
        self._saved_graph(timesteps[0])
        for index in range(1, int(is_truncated.sum(0).max())):
            self._saved_graph(timesteps[index])

    def _evaluate_saved_inputs(self, timesteps: Tensor) -> None:
        """Evaluate and record one final observation per env, at its entry of [B] `timesteps`."""
        rows = timesteps * self._layout.env_count + self._env_indices
        step = {k: v.flatten(0, 1).index_select(0, rows) for k, v in self._saved_inputs.items()}
        step["done_flags"].zero_()
        records = self.actor.evaluate_final_observation(step)
        for name, field in self._buffers["final_records"].items():
            field.index_copy_(0, rows, records[name].reshape(len(rows), *field.shape[1:]))

    def _get_indices(self, blocks: Sequence[BlockIndices]) -> Tensor:
        """Upload each timestep's indices once, as a copy from pageable memory may synchronize."""
        (block,) = blocks
        if block not in self._cached_indices:
            self._cached_indices[block] = super()._get_indices(blocks).to(self._device)
        return self._cached_indices[block]
