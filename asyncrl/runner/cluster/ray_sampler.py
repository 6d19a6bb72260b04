"""The learner's sampler on a Ray cluster, which partitions the envs over the nodes."""

import logging
import time
from collections import deque
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import RayError

from asyncrl.errors import RunError
from asyncrl.learner.batchers import StagingBuffer
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, PolledTimer
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.protocols import Algorithm, Chunk
from asyncrl.runner.cluster.node_pool import Node, NodePool
from asyncrl.runner.cluster.sampler_actor import (
    CollectResult,
    EnvAssignment,
    SerializedChunk,
    SerializedWeights,
)
from asyncrl.runner.job import TrainingJob

_MAX_INLINE_BYTES = 90_000  # Ray's limit for arguments is 100 KiB
_STARTUP_WAIT_SECONDS = 30.0  # how long the first ready nodes wait for the others
_NO_NODE_TIMEOUT_FACTOR = 5  # the run waits this many times --stall-seconds for a node

log = logging.getLogger("asyncrl")


class RaySampler:
    """The env count and batch size are independent of the number of nodes.

    When that number changes, the envs are repartitioned. A node whose shard moves creates new envs.
    """

    def __init__(self, job: TrainingJob, supervisor: Supervisor, algorithm: Algorithm) -> None:
        config, actor = job.config, algorithm.actor
        self._job, self._supervisor, self._model = job, supervisor, actor.model
        self._staging = StagingBuffer(actor.fields, config.rollout, config.envs, config.device)
        self._received: deque[tuple[Node, SerializedChunk]] = deque()
        self._pool, self._attempts = NodePool(job, supervisor), count()
        self._active_nodes: list[Node] = []
        self._has_sampled = False
        self._startup_timer = PolledTimer()
        self._no_node_timer: PolledTimer | None = None
        self.publish_weights(algorithm.version)
        try:
            while not self._has_sampled:  # so that start-up does not count as training time
                self._poll_nodes(POLL_TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise

    def acquire_chunk(self) -> Chunk:
        self._poll_nodes(0)
        while not self._received:
            self._poll_nodes(POLL_TIMEOUT_SECONDS)
        (node, source), free_count = self._received.popleft(), self._staging.free_env_count
        if source.env_slice.stop - source.env_slice.start > free_count:  # the group size changed
            self._received.appendleft((node, source.select_envs(slice(free_count, None))))
            source = source.select_envs(slice(free_count))
        chunk = self._staging.allocate_chunk(source.env_slice, source.policy_version)
        views = chunk.get_views()
        for name, array in source.arrays.items():
            if views[name].is_cpu:  # torch does not accept Ray's read-only arrays
                views[name].numpy()[...] = array
            else:
                views[name].copy_(torch.tensor(array))
        self._update_active_nodes()
        self._request_chunks()
        return chunk

    def publish_weights(self, version: int) -> None:
        self._version = version
        self._weights: Any = None  # serialized once, when the first node needs them

    def get_busy_seconds(self) -> dict[str, float]:
        counters = [node.busy_seconds for node in self._active_nodes if node.busy_seconds]
        return {stage: fmean(c[stage] for c in counters) for stage in next(iter(counters), {})}

    def close(self) -> None:
        self._pool.close()

    def _poll_nodes(self, timeout_seconds: float) -> None:
        self._supervisor.poll_workers()
        self._pool.poll_nodes()
        self._update_active_nodes()
        self._request_chunks()
        nodes = {node.pending_call: node for node in self._pool.nodes.values() if node.pending_call}
        if not nodes:
            time.sleep(timeout_seconds)
            return
        for call in ray.wait(list(nodes), timeout=timeout_seconds)[0]:
            node = nodes[call]
            node.pending_call = None
            try:
                result = ray.get(call)
            except RayError as error:
                self._pool.handle_call_error(node, error)
                continue
            if node.is_ready:
                self._handle_result(node, result)
            node.is_ready, node.start_timer = True, None

    def _handle_result(self, node: Node, result: CollectResult) -> None:
        node.context.set_initialized(result.assignment == node.assignment)
        node.confirmed_assignment = result.assignment
        for message in result.messages:
            self._pool.handle_message(node, message)
        if result.chunks and result.assignment == node.assignment:  # or its envs were reassigned
            self._has_sampled = True
            node.busy_seconds = result.busy_seconds
            self._received.extend((node, chunk) for chunk in result.chunks)

    def _request_chunks(self) -> None:
        backlogged_nodes = {node for node, _ in self._received}
        for node in self._active_nodes:
            has_envs = node.assignment or node.confirmed_assignment
            if node.pending_call or node in backlogged_nodes or not has_envs:
                continue
            weights = None
            if node.policy_version != self._version:
                self._weights = self._weights or self._serialize_weights()
                weights, node.policy_version = self._weights, self._version
            node.pending_call = node.actor.collect_chunks.remote(node.assignment, weights)

    def _serialize_weights(self) -> Any:
        """Small weights are passed inline, which is faster than a fetch from the object store."""
        weights = SerializedWeights.from_model(self._model, self._version)
        is_small = sum(array.nbytes for array in weights.arrays) < _MAX_INLINE_BYTES
        return weights if is_small else ray.put(weights)

    def _update_active_nodes(self) -> None:
        nodes = self._pool.nodes.values()
        ready_nodes = [node for node in nodes if node.is_ready]
        timer = self._startup_timer
        is_starting = not self._has_sampled and timer.poll_seconds() < _STARTUP_WAIT_SECONDS
        self._check_node_timeout(has_nodes=bool(ready_nodes or (nodes and is_starting)))
        awaits_others = is_starting and len(ready_nodes) < len(nodes)
        if ready_nodes != self._active_nodes and not awaits_others:
            self._active_nodes = ready_nodes
            if ready_nodes:
                self._partition_envs()

    def _partition_envs(self) -> None:
        """Assign whole env groups, in proportion to each node's workers."""
        config, attempt = self._job.config, next(self._attempts)
        worker_offsets = np.cumsum([0, *(node.worker_count for node in self._active_nodes)])
        total = self._job.topology.get_layout(config, config.envs, int(worker_offsets[-1]))
        bounds = (worker_offsets * total.group_count // worker_offsets[-1]).tolist()
        for node, start, stop in zip(self._active_nodes, bounds, bounds[1:], strict=False):
            layout = replace(total, group_count=stop - start, slot_count=2 * (stop - start))
            assignment = EnvAssignment(layout, start * total.group_size, node.worker_count, attempt)
            if not node.assignment or assignment != node.assignment._replace(attempt=attempt):
                node.assignment = assignment if layout.group_count else None
                node.context.set_initialized(False)

    def _check_node_timeout(self, has_nodes: bool) -> None:
        timeout = _NO_NODE_TIMEOUT_FACTOR * self._job.config.stall_seconds
        if has_nodes:
            self._no_node_timer = None
        elif self._no_node_timer is None:
            self._no_node_timer = PolledTimer()
            log.warning("No Ray node can sample; waiting up to %g s for one", timeout)
        elif self._no_node_timer.poll_seconds() > timeout:
            raise RunError(f"no Ray node has been able to sample for {timeout:g} s")
