"""Reanalysis: recomputes the policy targets of stored steps with the current weights.

It is independent of the search: the fields that the actor records now replace the stored ones.
"""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from asyncrl.learner.replay.sequence_buffer import SequenceBuffer
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, worker_context
from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.parallel.supervisor import Restart, Supervisor
from asyncrl.parallel.weight_store import WeightReader, WeightStore, get_weights
from asyncrl.protocols import Actor
from asyncrl.spec import Arrays
from asyncrl.utils.arrays import to_numpy

_MAX_INFERENCE_ROWS = 512  # per call of the actor, which bounds its memory

type ActorFactory = Callable[[], Actor]


class Request(NamedTuple):
    start_rows: np.ndarray  # [minibatches, sequences]
    rows: np.ndarray  # all steps of those sequences
    insertion_id: int  # the buffer's, when they were sampled


class Reanalyzer:
    """Samples `sequence_count` sequences per minibatch, and recomputes their policy targets.

    Workers prefetch them. The learner computes any shortfall, so it never waits for a worker.

    Attributes:
        total_count: The number of minibatches sampled.
        delegated_count: The number of those that workers computed.
    """

    def __init__(
        self, replay: SequenceBuffer, actor: Actor, sequence_count: int, rng: np.random.Generator
    ) -> None:
        self._replay, self._actor = replay, actor
        self._sequence_count, self._rng = sequence_count, rng
        self._supervisor: Supervisor | None = None
        self._workers: list[ReanalysisWorker] = []
        self._prefetched: deque[tuple[np.ndarray, int]] = deque()  # start rows and insertion id
        self.total_count = self.delegated_count = 0

    def start_workers(
        self, supervisor: Supervisor, make_actor: ActorFactory, worker_count: int, request_size: int
    ) -> None:
        """Start `worker_count` workers, which each compute `request_size` minibatches at once."""
        self._supervisor, self._request_size = supervisor, request_size
        row_count = request_size * self._sequence_count * self._replay.sequence_length
        # Repeated failures under one name would abort the run, so each restart gets a new name.
        names = (f"reanalysis process {index}" for index in count())
        for _ in range(worker_count):
            self._workers.append(ReanalysisWorker(self._replay, self._actor, row_count))
            self._workers[-1].start(supervisor, make_actor, names)

    def poll_workers(self) -> None:
        """Restart any workers that have failed."""
        if self._supervisor:
            self._supervisor.poll_workers()

    def sample_indices(self, minibatch_count: int) -> np.ndarray:
        """Return the [minibatch_count, sequence_count] start rows of reanalyzed sequences."""
        for worker in self._workers:
            if len(self._prefetched) < minibatch_count and not worker.is_busy:
                self._collect_and_submit(worker)
        minibatches: list[np.ndarray] = []
        while self._prefetched and len(minibatches) < minibatch_count:
            start_rows, insertion_id = self._prefetched.popleft()
            start_rows = start_rows[self._replay.is_unchanged(start_rows, insertion_id)]
            if len(start_rows):  # repeats replace the few sequences that were evicted meanwhile
                minibatches.append(np.resize(start_rows, self._sequence_count))
        self.total_count += minibatch_count
        self.delegated_count += len(minibatches)
        if missing_count := minibatch_count - len(minibatches):
            start_rows, rows, insertion_id = self._sample_request(missing_count)
            observations, names = self._replay.get_observations(rows), self._replay.target_fields
            targets = _compute_policy_targets(self._actor, observations, names)
            self._replay.update_targets(rows, targets, insertion_id)
            minibatches.extend(start_rows)
        return np.stack(minibatches)

    def _collect_and_submit(self, worker: ReanalysisWorker) -> None:
        if worker.request:
            start_rows, rows, insertion_id = worker.request
            self._replay.update_targets(rows, worker.receive_targets(), insertion_id)
            self._prefetched.extend((minibatch, insertion_id) for minibatch in start_rows)
        worker.submit(self._sample_request(self._request_size))

    def _sample_request(self, minibatch_count: int) -> Request:
        shape, replay = (minibatch_count, self._sequence_count), self._replay
        starts = replay.sample_indices(self._rng.random(shape))
        return Request(starts.reshape(shape), replay.get_unique_rows(starts), replay.insertion_id)


class ReanalysisWorker:
    """The learner's non-blocking handle to a worker process, which is restarted if it fails.

    The process owns the shared memory from a request until its reply, so it needs no lock.

    Args:
        actor: The learner's actor, whose weights are sent with each request.
        row_count: The maximum number of steps in a request.

    Attributes:
        request: The latest request to the current process, or None if it has had none.
    """

    def __init__(self, replay: SequenceBuffer, actor: Actor, row_count: int) -> None:
        self._replay, self._model = replay, actor.model
        observation_fields = {k: replay.spec.step_fields[k] for k in replay.spec.observations}
        self._weights = WeightStore(get_weights(self._model), torch.device("cpu"))
        self._observations = SharedArrays(observation_fields, row_count)
        self._targets = SharedArrays(replay.target_fields, row_count)

    def start(self, supervisor: Supervisor, make_actor: ActorFactory, names: Iterator[str]) -> None:
        """Start a process under the next of `names`, and again whenever it fails."""
        self.request: Request | None = None
        # Both ends stay open here, so that the worker's death causes no EOF or broken pipe.
        self._connection, self._child_connection = multiprocessing.Pipe()
        supervisor.start_worker(
            next(names), _run_worker, make_actor, self._child_connection, self._weights,
            self._observations, self._targets,
            on_failure=Restart(partial(self.start, supervisor, make_actor, names)),
        )  # fmt: skip

    @property
    def is_busy(self) -> bool:
        return self.request is not None and not self._connection.poll()

    def submit(self, request: Request) -> None:
        self.request, row_count = request, len(request.rows)
        self._weights.publish(get_weights(self._model), version=0)
        for name, values in self._replay.get_observations(request.rows).items():
            self._observations.arrays[name][:row_count] = to_numpy(values)
        self._connection.send(row_count)

    def receive_targets(self) -> Arrays:
        """Return views of the result of `request`. Call it once, when the worker is not busy."""
        row_count = self._connection.recv()
        return {name: array[:row_count] for name, array in self._targets.arrays.items()}


def _run_worker(
    make_actor: ActorFactory,
    connection: Connection,
    weights: WeightStore,
    observations: SharedArrays,
    targets: SharedArrays,
) -> None:
    actor, context = make_actor(), worker_context.get()
    weight_reader = WeightReader(weights, actor.model)
    while True:
        while not connection.poll(POLL_TIMEOUT_SECONDS):
            context.send_heartbeat()
        row_count = connection.recv()
        weight_reader.refresh()
        actor.on_weights_updated()
        inputs = {name: array[:row_count] for name, array in observations.arrays.items()}
        for name, values in _compute_policy_targets(actor, inputs, targets.arrays).items():
            targets.arrays[name][:row_count] = to_numpy(values)
        context.set_initialized(True)
        connection.send(row_count)


@torch.no_grad()
def _compute_policy_targets(actor: Actor, observations: Arrays, names: Iterable[str]) -> Arrays:
    """Return the tensors `names` that a feedforward `actor` records for [N, ...] `observations`."""
    device, results = next(actor.model.parameters()).device, []
    splits = [torch.as_tensor(array).split(_MAX_INFERENCE_ROWS) for array in observations.values()]
    for tensors in zip(*splits, strict=True):
        step = {name: tensor.to(device) for name, tensor in zip(observations, tensors, strict=True)}
        step["state"] = torch.zeros(len(tensors[0]), 0, device=device)
        results.append(actor.act(step)[0])
        worker_context.get().send_heartbeat()
    return {name: torch.cat([result[name] for result in results]) for name in names}
