"""`TrainingJob`: the picklable description of a run, from which any process builds its part."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np

from asyncrl.config import Config
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.envs.seeding import TRAINING_STREAM, generate_seeds
from asyncrl.errors import OptionError
from asyncrl.learner.factory import create_learner, get_algorithm_class
from asyncrl.learner.learner import Learner
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.protocols import Actor, Algorithm, EnvFactory, LearnerState, ProcessGroup
from asyncrl.runner.memory import require_memory
from asyncrl.runner.topology import Topology
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.parallel_sampler import ParallelSampler
from asyncrl.sampler.rollout_worker import derive_retry_seeds
from asyncrl.spec import FINAL_PREFIX, EnvSpec, get_row_bytes
from asyncrl.utils.torch_private import tree_leaves
from asyncrl.utils.torch_setup import configure_torch

_TORCH_STREAM = 2  # follows the envs' streams of seeds
_MIN_CONTEXT_BYTES = 100_000_000  # of each process that uses a GPU; several times more is usual


class SeedStream(IntEnum):
    """Independent streams of torch seeds."""

    INITIAL_WEIGHTS, INFERENCE, LEARNER, ALGORITHM_WORKER = range(4)


@dataclass(frozen=True)
class TrainingJob:
    config: Config
    topology: Topology
    spec: EnvSpec
    make_envs: EnvFactory
    first_step: int = 0  # all seeds depend on it, so that a resumed run repeats no episode
    simulator_bytes: int = 0  # of the CUDA kernels' states and assets, on all GPUs
    can_share_gpu: bool = True  # other processes on this machine can share GPU memory

    @classmethod
    def from_env(cls, config: Config, topology: Topology, env: ResolvedEnv) -> TrainingJob:
        make_envs = env.backends[config.backend]
        if topology.mode != "serial":
            make_envs = PickledCallable(make_envs)
        job = cls(config, topology, env.spec, make_envs)
        if config.backend != "cuda" or not env.make_simulator:
            return job
        simulator = env.make_simulator()
        state_bytes = config.envs * simulator.initial_state.nbytes
        return replace(job, simulator_bytes=state_bytes + config.learners * simulator.assets.nbytes)

    def get_env_shard(self, peers: ProcessGroup) -> slice:
        """Return the global indices of the envs that this rank samples."""
        indices = np.arange(self.config.envs).reshape(-1, self.topology.env_multiple)
        shard = np.array_split(indices, peers.world_size)[peers.rank]
        return slice(int(shard[0, 0]), int(shard[-1, -1]) + 1)

    def get_env_seeds(self, attempt: int = 0) -> np.ndarray:
        """Return the [envs] seeds of all envs. `attempt` is nonzero after a restart."""
        seeds = generate_seeds(self.config.seed, self.config.envs, TRAINING_STREAM, self.first_step)
        return derive_retry_seeds(seeds, attempt) if attempt else seeds

    def configure_process(self, *stream: int, core_count: int = 1) -> None:
        """Seed torch from `stream`, and let it use up to `core_count` threads."""
        config = self.config
        (seed,) = generate_seeds(config.seed, 1, _TORCH_STREAM, *stream, self.first_step)
        # Only convolutions benefit from threads. Small operations stall if a thread is preempted.
        uses_threads = config.device == "cpu" and self.spec.has_images
        configure_torch(max(1, core_count) if uses_threads else 1, int(seed), config.precision)

    def create_learner(self, peers: ProcessGroup) -> Learner:
        return create_learner(self.config, self.spec, peers, self.get_env_shard(peers))

    def create_worker_actor(self, *stream: int) -> Actor:
        """Configure a worker's process, and create an untrained actor in it."""
        self.configure_process(*stream)
        return get_algorithm_class(self.config, self.spec).make_actor(self.config, self.spec)

    def create_parallel_sampler(
        self,
        actor: Actor,
        version: int,
        layout: Layout,
        first_env: int,
        worker_count: int,
        supervisor: Supervisor,
        attempt: int = 0,
    ) -> ParallelSampler:
        make_actor = partial(self.create_worker_actor, SeedStream.INFERENCE, first_env, attempt)
        seeds = self.get_env_seeds(attempt)[first_env : first_env + layout.env_count]
        return ParallelSampler(
            actor, version, make_actor, self.spec, self.make_envs, seeds, layout,
            min(worker_count, layout.group_count), supervisor, first_env,
        )  # fmt: skip

    def create_initial_state(self, resumed: LearnerState | None) -> LearnerState:
        """Return the state that every learner loads, or raise `OptionError` if it cannot fit."""
        cpu_job = replace(self, config=replace(self.config, device="cpu", precision="fp32"))
        cpu_job.configure_process(SeedStream.INITIAL_WEIGHTS)
        learner = cpu_job.create_learner(SingleProcessGroup())
        if resumed:
            try:
                learner.load_state_dict(resumed)
            except (RuntimeError, KeyError) as error:
                raise OptionError(f"the network does not match the checkpoint: {error}") from None
        state = learner.state_dict()
        subject = f"the buffers for {self.config.envs:,} envs"
        advice = "lower --envs, --rollout, --minibatch or any --replay-size"
        for device, required in self.estimate_buffer_bytes(learner.algorithm, state).items():
            require_memory(subject, required, advice, device, self.topology.world_size)
        return state

    def estimate_buffer_bytes(self, algorithm: Algorithm, state: LearnerState) -> dict[str, int]:
        """Return a lower bound on each device's memory, without host envs and activations."""
        config, topology, fields = self.config, self.topology, algorithm.actor.fields
        layout = topology.get_layout(config, config.envs, topology.worker_count or 1)
        row_count = layout.trajectory_row_count + config.minibatch
        state_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(state))
        required: dict[str, int] = {config.device: 0} | {"cpu": algorithm.batcher.nbytes}
        required[config.device] += row_count * get_row_bytes(fields)
        required[config.device] += topology.world_size * state_bytes
        step_buffer_device = "cuda" if config.backend == "cuda" else "cpu"
        required[step_buffer_device] += config.envs * get_row_bytes(self.spec.fields)
        if config.backend == "cuda" and any(k.startswith(FINAL_PREFIX) for k in fields):
            saved_row_bytes = get_row_bytes(self.spec.step_fields)  # see `QueuedInference`
            required["cuda"] += layout.trajectory_row_count * saved_row_bytes
        if config.device == "cuda":
            required["cuda"] += self.simulator_bytes
            required["cuda"] += self._count_gpu_workers() * _MIN_CONTEXT_BYTES
        return required

    def _count_gpu_workers(self) -> int:
        """Return the processes that create a CUDA context, other than the root process."""
        topology = self.topology
        learner_count = 0 if topology.trainer == "local" else topology.world_size
        inference_count = topology.world_size if topology.sampler == "parallel" else 0
        return learner_count + inference_count + self.config.reanalysis_workers
