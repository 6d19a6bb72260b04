"""The Ray actor on each node, which runs a `ParallelSampler` for the remote learner."""

import sys
import time
from dataclasses import replace
from typing import NamedTuple

import cloudpickle
import numpy as np
import torch

from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, WorkerFailure, WorkerMessage
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.supervisor import Abort, Supervisor
from asyncrl.parallel.weight_store import get_weights
from asyncrl.protocols import Chunk
from asyncrl.runner.job import TrainingJob
from asyncrl.sampler.inference_worker import has_final_observations
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.parallel_sampler import ParallelSampler
from asyncrl.sampler.rollout_worker import validate_env_creation
from asyncrl.spec import FINAL_PREFIX, Arrays, EnvStatistics
from asyncrl.utils.tensors import copy_to_host
from asyncrl.utils.torch_setup import has_native_bf16


class EnvAssignment(NamedTuple):
    """A node's shard of the envs."""

    layout: Layout
    first_env: int
    worker_count: int
    attempt: int  # the number of earlier partitions of the envs


class SerializedWeights(NamedTuple):
    """In fp32, because each node selects its own precision."""

    version: int
    arrays: list[np.ndarray]

    @classmethod
    def from_model(cls, model: torch.nn.Module, version: int) -> SerializedWeights:
        return cls(version, [copy_to_host(tensor).numpy() for tensor in get_weights(model)])


class SerializedChunk(NamedTuple):
    """The `final_` fields are omitted if no row has a final observation."""

    arrays: Arrays  # [T + 1, B, ...]
    env_slice: slice
    policy_version: int

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> SerializedChunk:
        views = chunk.get_views()
        if not has_final_observations(views["done_flags"]):
            views = {
                name: view for name, view in views.items() if not name.startswith(FINAL_PREFIX)
            }
        arrays = {name: view.cpu().numpy() for name, view in views.items()}
        return cls(arrays, chunk.env_slice, chunk.policy_version)

    def select_envs(self, columns: slice) -> SerializedChunk:
        envs = range(self.env_slice.start, self.env_slice.stop)[columns]
        arrays = {name: array[:, columns] for name, array in self.arrays.items()}
        return SerializedChunk(arrays, slice(envs.start, envs.stop), self.policy_version)


class CollectResult(NamedTuple):
    assignment: EnvAssignment | None
    chunks: list[SerializedChunk]
    messages: list[WorkerMessage]
    busy_seconds: dict[str, float]


class SamplerActor:
    """Returned chunks keep their slots until the next call, which provides the back-pressure."""

    def __init__(self) -> None:
        self._assignment: EnvAssignment | None = None
        self._sampler: ParallelSampler | None = None
        self._sent_chunks: list[Chunk] = []
        self._messages: list[WorkerMessage] = []

    def initialize(
        self,
        pickled_job: bytes,
        import_paths: list[str],
        has_gpu: bool,
        env_statistics: EnvStatistics,
    ) -> None:
        """Raise if this node cannot sample, before any envs are reassigned to it."""
        sys.path += [path for path in import_paths if path not in sys.path]
        job: TrainingJob = cloudpickle.loads(pickled_job)
        config = replace(job.config, device="cuda" if has_gpu else "cpu")
        if not has_native_bf16(config.device):
            config = replace(config, precision="fp32")
        self._job = replace(job, config=config, make_envs=PickledCallable(job.make_envs))
        self._actor, self._version = self._job.create_worker_actor(), -1
        self._supervisor = Supervisor(self._handle_message, config.stall_seconds)
        self._supervisor.env_statistics.update(env_statistics)
        _validate_envs(self._job)

    def collect_chunks(
        self, assignment: EnvAssignment | None, weights: SerializedWeights | None
    ) -> CollectResult:
        """Return the completed chunks, or none after a short timeout."""
        if weights:
            self._load_weights(weights)
        while self._sent_chunks:
            self._sent_chunks.pop().release()
        if assignment != self._assignment:
            self._apply_assignment(assignment)
        if not (assignment and self._sampler):
            return CollectResult(None, [], [], {})
        while len(self._sent_chunks) < assignment.layout.group_count:
            timeout_seconds = 0 if self._sent_chunks else POLL_TIMEOUT_SECONDS
            if not (chunk := self._sampler.try_acquire_chunk(timeout_seconds)):
                break
            self._sent_chunks.append(chunk)
        messages, self._messages = self._messages, []
        chunks = list(map(SerializedChunk.from_chunk, self._sent_chunks))
        return CollectResult(assignment, chunks, messages, self._sampler.get_busy_seconds())

    def close(self) -> None:
        self._apply_assignment(None)

    def _handle_message(self, message: WorkerMessage) -> None:
        if isinstance(message, WorkerFailure) and not self._sampler:
            raise RunError(f"{message.name} {message.cause}")  # start-up would retry indefinitely
        self._messages.append(message)

    def _load_weights(self, weights: SerializedWeights) -> None:
        for tensor, array in zip(get_weights(self._actor.model), weights.arrays, strict=True):
            tensor.copy_(torch.tensor(array))
        self._version = weights.version
        if self._sampler:
            self._sampler.publish_weights(self._version)

    def _apply_assignment(self, assignment: EnvAssignment | None) -> None:
        if self._sampler:
            self._sampler.close()
        self._assignment, self._sampler = assignment, None
        if assignment:
            layout, first_env, worker_count, attempt = assignment
            self._sampler = self._job.create_parallel_sampler(
                self._actor,
                self._version,
                layout,
                first_env,
                worker_count,
                self._supervisor,
                attempt,
            )


def _validate_envs(job: TrainingJob) -> None:
    """Create envs in a separate process, because they may crash it."""
    supervisor, seeds = Supervisor(lambda _: None), job.get_env_seeds()[: job.topology.env_multiple]
    supervisor.start_worker(
        "the env", validate_env_creation, job.make_envs, seeds, job.spec,
        on_failure=Abort("{name} cannot be created; its process {cause}"),
    )  # fmt: skip
    while supervisor.worker_names:
        time.sleep(0.02)
        supervisor.poll_workers()
