"""The sampler that runs rollout workers and an inference worker in separate processes."""

import multiprocessing
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, PolledTimer
from asyncrl.parallel.shared_memory import SharedArrays, SharedTensors
from asyncrl.parallel.supervisor import Restart, Supervisor
from asyncrl.parallel.weight_store import WeightStore, get_weights
from asyncrl.protocols import Actor, Chunk, EnvFactory
from asyncrl.sampler.channels import ActionReadyPipe, InferenceRequestQueue
from asyncrl.sampler.inference_worker import (
    READY,
    Channels,
    CompletedSlot,
    DiscardGroups,
    SharedBuffers,
    run_inference_worker,
)
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.rollout_worker import derive_retry_seeds, run_rollout_worker
from asyncrl.spec import EnvSpec, Field

_INFERENCE_WORKER = "the inference worker"
_DEADLOCK_TIMEOUT_SECONDS = 5.0  # for the inference worker's reply after a rollout worker died
_BUSY_SECONDS = dict.fromkeys(["envs", "policy"], Field((), "float64"))


class ParallelSampler:
    """The learner's end of the worker processes.

    A failed rollout worker restarts alone, unless it died holding the request queue's lock. In that
    case, and when the inference worker fails with every env's recurrent state, all workers restart
    on new channels. The learner never uses the queue, so it can always save the run.

    Args:
        actor: The learner's actor, whose weights are published.
        version: The version of those weights.
        make_actor: Creates the inference worker's actor, in that process.
        seeds: [layout.env_count] seeds, one per env.
        first_env: The global index of the first env.
    """

    def __init__(
        self,
        actor: Actor,
        version: int,
        make_actor: Callable[[], Actor],
        spec: EnvSpec,
        make_envs: EnvFactory,
        seeds: np.ndarray,
        layout: Layout,
        worker_count: int,
        supervisor: Supervisor,
        first_env: int = 0,
    ) -> None:
        self._model, self._make_actor, self._spec = actor.model, make_actor, spec
        self._make_envs, self._seeds = make_envs, seeds
        self._layout, self._supervisor = layout, supervisor
        self._rollout_names = [f"rollout worker {index}" for index in range(worker_count)]
        device = next(actor.model.parameters()).device
        self._buffers = SharedBuffers(
            layout,
            first_env,
            step_buffer=SharedArrays(spec.fields, layout.env_count),
            trajectory_buffer=SharedTensors(actor.fields, layout.trajectory_row_count, device),
            weights=WeightStore(get_weights(actor.model)),
            busy_seconds=SharedArrays(_BUSY_SECONDS, layout.group_count),
        )
        self._trajectories = self._buffers.trajectory_buffer.tensors
        self._completed_slots: deque[CompletedSlot] = deque()
        self._held_slots: set[int] = set()  # completed or acquired
        self._freed_slots: list[int] = []  # not yet sent to the inference worker
        self._attempts = count(1)
        self.publish_weights(version)
        self._start_workers()
        self._is_ready = False
        while not self._is_ready:  # so that start-up does not count as training time
            supervisor.poll_workers()
            self._receive_message()

    def acquire_chunk(self) -> Chunk:
        while not (chunk := self.try_acquire_chunk(POLL_TIMEOUT_SECONDS)):
            pass
        return chunk

    def try_acquire_chunk(self, timeout_seconds: float) -> Chunk | None:
        self._supervisor.poll_workers()
        if self._freed_slots:  # as one message, or both ends could block on a full pipe
            self._connection.send(self._freed_slots)
            self._freed_slots = []
        if not self._completed_slots:
            self._receive_message(timeout_seconds)
        if not self._completed_slots:
            return None
        completed, first_env = self._completed_slots.popleft(), self._buffers.first_env
        return completed.to_chunk(self._layout, self._trajectories, first_env, self._free_slot)

    def publish_weights(self, version: int) -> None:
        self._buffers.weights.publish(get_weights(self._model), version)

    def get_busy_seconds(self) -> dict[str, float]:
        counters = self._buffers.busy_seconds.arrays
        env_seconds = counters["envs"].sum() / len(self._rollout_names)
        return {"envs": float(env_seconds), "policy": float(counters["policy"][0])}

    def close(self) -> None:
        self._supervisor.stop_workers([_INFERENCE_WORKER, *self._rollout_names])
        # Torch warns at exit about shared GPU memory that is still referenced.
        self._trajectories.clear()
        del self._buffers

    def _free_slot(self, slot: int) -> None:
        self._held_slots.remove(slot)
        self._freed_slots.append(slot)

    def _receive_message(self, timeout_seconds: float = POLL_TIMEOUT_SECONDS) -> Any:
        message = self._connection.recv() if self._connection.poll(timeout_seconds) else None
        self._is_ready |= message == READY
        if isinstance(message, CompletedSlot):
            self._completed_slots.append(message)
            self._held_slots.add(message.slot)
        return message

    def _start_workers(self) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        requests = InferenceRequestQueue(self._layout.group_count)
        ready_groups = [ActionReadyPipe() for _ in self._rollout_names]
        self._channels = Channels(requests, ready_groups, child_connection)
        self._freed_slots = sorted(set(range(self._layout.slot_count)) - self._held_slots)
        self._supervisor.start_worker(
            _INFERENCE_WORKER, run_inference_worker, self._make_actor, self._spec, self._buffers,
            self._channels, on_failure=Restart(self._restart_all_workers),
        )  # fmt: skip
        for index in range(len(self._rollout_names)):
            self._start_rollout_worker(index)

    def _start_rollout_worker(self, index: int) -> None:
        groups, buffers, channels = self._get_groups(index), self._buffers, self._channels
        seeds = self._seeds.reshape(self._layout.group_count, -1)[groups]
        self._supervisor.start_worker(
            self._rollout_names[index], run_rollout_worker, self._make_envs, seeds, self._layout,
            groups, buffers.step_buffer, channels.ready_groups[index], channels.requests,
            buffers.busy_seconds, on_failure=Restart(partial(self._restart_rollout_worker, index)),
        )  # fmt: skip

    def _get_groups(self, worker_index: int) -> list[int]:
        return list(range(worker_index, self._layout.group_count, len(self._rollout_names)))

    def _restart_all_workers(self) -> None:
        self._seeds = derive_retry_seeds(self._seeds, next(self._attempts))
        self._supervisor.stop_workers([_INFERENCE_WORKER, *self._rollout_names])
        self._start_workers()

    def _restart_rollout_worker(self, index: int) -> None:
        self._connection.send(DiscardGroups(self._get_groups(index)))
        timer = PolledTimer()
        while not isinstance(self._receive_message(), DiscardGroups):
            if timer.poll_seconds() > _DEADLOCK_TIMEOUT_SECONDS:
                self._restart_all_workers()
                return
        self._seeds = derive_retry_seeds(self._seeds, next(self._attempts))
        self._channels.ready_groups[index].clear()
        self._start_rollout_worker(index)
