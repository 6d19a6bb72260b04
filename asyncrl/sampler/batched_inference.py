"""Runs the actor on a batch of env groups, and writes their actions and trajectory records."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.protocols import Actor
from asyncrl.sampler.layout import Layout
from asyncrl.spec import FINAL_PREFIX, Arrays, EnvSpec
from asyncrl.utils.cuda_graph import CudaGraphFunction
from asyncrl.utils.torch_private import foreach_copy


class BlockIndices(NamedTuple):
    """Where one group's inference reads and writes, in blocks of `Layout.group_size` rows."""

    group: int  # in the step buffer
    trajectory: int  # in the trajectory buffer
    next_state: int  # in the recurrent states; from `Layout.group_count` on, it is discarded


class BatchedInference(ABC):
    """Owns each env's recurrent state, and processes any set of groups as one batch.

    Args:
        step_buffer: [env_count, ...] tensors of `spec.fields`.
        trajectory_buffer: [trajectory_row_count, ...] tensors of `actor.fields`.
        first_env: The global index of the step buffer's first env.
    """

    def __init__(
        self,
        actor: Actor,
        spec: EnvSpec,
        layout: Layout,
        step_buffer: Arrays,
        trajectory_buffer: Arrays,
        first_env: int,
    ) -> None:
        self.actor, self._layout = actor, layout
        self._device = device = trajectory_buffer["reward"].device
        states = {"state": torch.zeros(2 * layout.env_count, actor.state_size, device=device)}
        inputs = _select_fields(step_buffer, spec.step_fields) | states
        if "env" in trajectory_buffer:
            inputs["env"] = torch.arange(layout.env_count, device=device) + first_env
        final_records = {k: v for k, v in trajectory_buffer.items() if k.startswith(FINAL_PREFIX)}
        self.records_final_observations = bool(final_records)
        self._buffers = {
            "step": inputs,
            "final_step": _select_fields(step_buffer, spec.final_fields),
            "actions": _select_fields(step_buffer, spec.action_fields),
            "states": states,
            "records": {k: v for k, v in trajectory_buffer.items() if k not in final_records},
            "final_records": final_records,
        }

    def act(self, blocks: Sequence[BlockIndices]) -> None:
        self._act(*zip(*blocks, strict=True))

    def evaluate_final_observations(self, blocks: Sequence[BlockIndices]) -> None:
        """Record the `final_` fields. Call it before `act`, which resets the recurrent state."""
        self._evaluate_final_observations(*zip(*blocks, strict=True))

    def _act(self, groups: Any, trajectory_blocks: Any, state_blocks: Any) -> None:
        step = self._read("step", groups)
        records, state = self.actor.act(step)
        self._write("records", trajectory_blocks, step | records)
        self._write("actions", groups, records)
        if self.actor.state_size:
            self._write("states", state_blocks, {"state": state})

    def _evaluate_final_observations(self, groups: Any, trajectory_blocks: Any, _: Any) -> None:
        final_step, step = self._read("final_step", groups), self._read("step", groups)
        observations = {k.removeprefix(FINAL_PREFIX): v for k, v in final_step.items()}
        step = step | observations | {"done_flags": torch.zeros_like(step["done_flags"])}
        self._write("final_records", trajectory_blocks, self.actor.evaluate_final_observation(step))

    @abstractmethod
    def _read(self, buffer_name: str, blocks: Any) -> Arrays: ...

    @abstractmethod
    def _write(self, buffer_name: str, blocks: Any, values: Arrays) -> None: ...


class HostInference(BatchedInference):
    """Addresses blocks through views, so that a single group is read without a copy."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._get_views = cache(lambda name, i: self._layout.get_views(self._buffers[name], i))

    def _read(self, buffer_name: str, blocks: Sequence[int]) -> Arrays:
        if len(blocks) == 1:
            return self._get_views(buffer_name, blocks[0])
        views = [self._get_views(buffer_name, block) for block in blocks]
        return {name: torch.cat([view[name] for view in views]) for name in views[0]}

    def _write(self, buffer_name: str, blocks: Sequence[int], values: Arrays) -> None:
        for position, block in enumerate(blocks):
            targets = self._get_views(buffer_name, block)
            sources = values if len(blocks) == 1 else self._layout.get_views(values, position)
            foreach_copy(list(targets.values()), [sources[name] for name in targets])


class DeviceInference(BatchedInference):
    """Addresses blocks through index tensors, so that one CUDA graph serves any groups."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._act_graph = CudaGraphFunction(lambda indices: self._act(*indices), self._device)
        self._final_graph = CudaGraphFunction(
            lambda indices: self._evaluate_final_observations(*indices), self._device
        )

    def act(self, blocks: Sequence[BlockIndices]) -> None:
        indices = self._get_indices(blocks)
        if self.actor.waits_for_device:
            self._act(*indices.to(self._device))
        else:
            self._act_graph(indices)

    def evaluate_final_observations(self, blocks: Sequence[BlockIndices]) -> None:
        self._final_graph(self._get_indices(blocks))

    def _get_indices(self, blocks: Sequence[BlockIndices]) -> Tensor:
        """Return [3, len(blocks)]: one row per field of `BlockIndices`."""
        return torch.tensor(list(zip(*blocks, strict=True)))

    def _read(self, buffer_name: str, blocks: Tensor) -> Arrays:
        return {k: self._gather_blocks(v, blocks) for k, v in self._buffers[buffer_name].items()}

    def _write(self, buffer_name: str, blocks: Tensor, values: Arrays) -> None:
        for name, array in self._buffers[buffer_name].items():
            if array.numel():
                self._as_blocks(array).index_copy_(0, blocks, self._as_blocks(values[name]))

    def _gather_blocks(self, array: Tensor, blocks: Tensor) -> Tensor:
        shape = len(blocks) * self._layout.group_size, *array.shape[1:]
        if not array.numel():
            return array.new_empty(shape)
        return self._as_blocks(array).index_select(0, blocks).view(array.dtype).view(shape)

    def _as_blocks(self, array: Tensor) -> Tensor:
        """Return one row per block, as int64 if possible: indexing moves one element per thread."""
        rows = array.reshape(len(array) // self._layout.group_size, -1)
        can_widen = array.dtype == torch.uint8 and rows.shape[1] % 8 == 0
        return rows.view(torch.int64) if can_widen else rows


def create_inference(
    actor: Actor,
    spec: EnvSpec,
    layout: Layout,
    step_buffer: Arrays,
    trajectory_buffer: Arrays,
    first_env: int,
) -> BatchedInference:
    cls = DeviceInference if trajectory_buffer["reward"].is_cuda else HostInference
    return cls(actor, spec, layout, step_buffer, trajectory_buffer, first_env)


def _select_fields(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names}
