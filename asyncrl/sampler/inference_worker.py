"""The inference worker, which answers env groups' requests and fills the trajectory buffer."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, worker_context
from asyncrl.parallel.shared_memory import SharedArrays, SharedTensors
from asyncrl.parallel.weight_store import WeightReader, WeightStore
from asyncrl.protocols import Actor, Chunk
from asyncrl.sampler.batched_inference import BatchedInference, BlockIndices, create_inference
from asyncrl.sampler.channels import ActionReadyPipe, InferenceRequest, InferenceRequestQueue
from asyncrl.sampler.layout import Layout
from asyncrl.spec import AGENT_TRUNCATED, TRUNCATED, Arrays, EnvSpec
from asyncrl.utils.tensors import synchronize_device

READY = "ready"  # to the learner: the first envs are waiting for actions
_SLOT_POLL_SECONDS = 0.001  # while some groups wait for a free slot and others are stepping


class CompletedSlot(NamedTuple):
    slot: int
    group: int
    policy_version: int

    def to_chunk(
        self, layout: Layout, storage: Arrays, first_env: int, free_slot: Callable[[int], None]
    ) -> Chunk:
        start_row, stop_row = (
            layout.get_rows(layout.get_block_index(slot, 0)).start
            for slot in (self.slot, self.slot + 1)
        )
        rows = torch.arange(start_row, stop_row, device=storage["reward"].device)
        start_env = first_env + layout.get_rows(self.group).start
        return Chunk(
            storage,
            row_indices=rows.view(-1, layout.group_size),
            env_slice=slice(start_env, start_env + layout.group_size),
            policy_version=self.policy_version,
            release=lambda: free_slot(self.slot),
        )


class DiscardGroups(NamedTuple):
    """From the learner: these groups' rollout worker has failed. It is echoed when handled."""

    groups: Sequence[int]


@dataclass
class _SlotCursor:
    slot: int
    policy_version: int
    timestep: int = 0


class InferenceWorker:
    """Gives a group actions only while it has a slot to fill; groups queue for free slots.

    `done_flags` is the step buffer's [env_count] array. If it is None, because reading it would
    synchronize with the GPU, every step is treated as if it had final observations.
    """

    def __init__(self, inference: BatchedInference, layout: Layout, done_flags: Any) -> None:
        self.free_slots: deque[int] = deque()
        self.completed_slots: deque[CompletedSlot] = deque()
        self.waiting_groups: deque[int] = deque()  # those without a slot
        self._cursors: dict[int, _SlotCursor] = {}
        self._inference, self._layout, self._policy_version = inference, layout, -1
        group_rows = map(layout.get_rows, range(layout.group_count))
        self._done_flags = [] if done_flags is None else [done_flags[rows] for rows in group_rows]

    def set_policy_version(self, version: int) -> None:
        """Declare that the actor's model now has this `version` of the weights."""
        if version != self._policy_version:
            self._policy_version = version
            self._inference.actor.on_weights_updated()

    def process_requests(self, requests: list[InferenceRequest]) -> list[int]:
        """Run one batch of inference, and return the groups that can step."""
        groups = []
        for group, is_continuation in requests:
            if is_continuation:
                groups.append(group)
            else:
                self.discard_partial_chunk(group)
                self.waiting_groups.append(group)
        flags = self._done_flags
        if self._inference.records_final_observations and (
            truncated := [g for g in groups if not flags or has_final_observations(flags[g])]
        ):
            self._inference.evaluate_final_observations(list(map(self._get_blocks, truncated)))
        while self.waiting_groups and self.free_slots:
            groups.append(self.waiting_groups.popleft())
            self._cursors[groups[-1]] = _SlotCursor(self.free_slots.popleft(), self._policy_version)
        if groups:
            self._inference.act(list(map(self._get_blocks, groups)))
        return [group for group in groups if self._advance_cursor(group)]

    def discard_partial_chunk(self, group: int) -> None:
        if cursor := self._cursors.pop(group, None):
            self.free_slots.append(cursor.slot)
        elif group in self.waiting_groups:
            self.waiting_groups.remove(group)

    def _get_blocks(self, group: int) -> BlockIndices:
        cursor, layout = self._cursors[group], self._layout
        # A chunk's last timestep is processed again as the next chunk's first, from the same state.
        is_last = cursor.timestep == layout.rollout_length
        next_state = group + layout.group_count * is_last
        return BlockIndices(group, layout.get_block_index(cursor.slot, cursor.timestep), next_state)

    def _advance_cursor(self, group: int) -> bool:
        """Return False if the group's chunk is complete."""
        cursor = self._cursors[group]
        cursor.timestep += 1
        if cursor.timestep <= self._layout.rollout_length:
            return True
        del self._cursors[group]
        self.completed_slots.append(CompletedSlot(cursor.slot, group, cursor.policy_version))
        self.waiting_groups.append(group)
        return False


def has_final_observations(done_flags: Any) -> bool:
    maximum = int(done_flags.max())  # most steps need no second pass
    return maximum >= AGENT_TRUNCATED or (maximum >= TRUNCATED and (done_flags == TRUNCATED).any())


@dataclass(frozen=True)
class SharedBuffers:
    """The shared memory of a `ParallelSampler`, which outlives its workers."""

    layout: Layout
    first_env: int  # the global index of the step buffer's first env
    step_buffer: SharedArrays
    trajectory_buffer: SharedTensors
    weights: WeightStore
    busy_seconds: SharedArrays  # `envs` for each group, and `policy` in the first row


@dataclass(frozen=True)
class Channels:
    requests: InferenceRequestQueue
    ready_groups: list[ActionReadyPipe]  # one per rollout worker
    learner: Connection  # sends `CompletedSlot`s; receives lists of free slots


def run_inference_worker(
    make_actor: Callable[[], Actor], spec: EnvSpec, buffers: SharedBuffers, channels: Channels
) -> None:
    actor, trajectories, layout = make_actor(), buffers.trajectory_buffer.tensors, buffers.layout
    device, context = trajectories["reward"].device, worker_context.get()
    weights = WeightReader(buffers.weights, actor.model)
    with buffers.step_buffer.map_to_device(device) as steps, torch.inference_mode():
        inference = create_inference(actor, spec, layout, steps, trajectories, buffers.first_env)
        worker = InferenceWorker(inference, layout, buffers.step_buffer.arrays["done_flags"])
        while weights.version < 0 or channels.requests.is_empty():
            context.send_heartbeat()
            time.sleep(_SLOT_POLL_SECONDS)
            weights.refresh()
        channels.learner.send(READY)
        while True:
            requests = _wait_for_work(worker, channels, layout.group_count)
            start = time.perf_counter()
            weights.refresh()  # after receiving free slots, which are sent after their weights
            worker.set_policy_version(weights.version)
            ready_groups = worker.process_requests(requests)
            synchronize_device(device)
            for group in ready_groups:
                channels.ready_groups[group % len(channels.ready_groups)].put(group)
                context.set_initialized(True)
            while worker.completed_slots:
                channels.learner.send(worker.completed_slots.popleft())
            buffers.busy_seconds.arrays["policy"][0] += time.perf_counter() - start


def _wait_for_work(
    worker: InferenceWorker, channels: Channels, group_count: int
) -> list[InferenceRequest]:
    """Block until a group has stepped, or a slot is free for a waiting group."""
    while True:
        worker_context.get().send_heartbeat()
        all_wait = len(worker.waiting_groups) == group_count
        while channels.learner.poll(POLL_TIMEOUT_SECONDS * (all_wait and not worker.free_slots)):
            message = channels.learner.recv()
            if isinstance(message, DiscardGroups):
                return _discard_groups(message, worker, channels)
            worker.free_slots.extend(message)
        if worker.waiting_groups and worker.free_slots:
            return channels.requests.get_all(0)
        timeout_seconds = _SLOT_POLL_SECONDS if worker.waiting_groups else POLL_TIMEOUT_SECONDS
        if requests := channels.requests.get_all(timeout_seconds):
            return requests


def _discard_groups(
    command: DiscardGroups, worker: InferenceWorker, channels: Channels
) -> list[InferenceRequest]:
    """Return the other groups' requests. Draining the queue also proves that it is not locked."""
    requests = []
    while received := channels.requests.get_all(0):
        requests += received
    for group in command.groups:
        worker.discard_partial_chunk(group)
    channels.learner.send(command)
    return [request for request in requests if request[0] not in command.groups]
