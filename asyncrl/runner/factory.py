"""Builds the trainer and the sampler that a job's `Topology` specifies."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from asyncrl.parallel.all_reduce import (
    DistributedRendezvous,
    SharedMemoryRendezvous,
    SingleProcessGroup,
)
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.protocols import Algorithm, Delegating, LearnerState, ProcessGroup, Sampler
from asyncrl.runner.data_parallel_trainer import DataParallelTrainer
from asyncrl.runner.job import SeedStream, TrainingJob
from asyncrl.runner.local_trainer import LocalTrainer
from asyncrl.sampler.rollout_worker import EnvGroup
from asyncrl.sampler.serial_sampler import SerialSampler


@contextmanager
def create_trainer(
    job: TrainingJob, state: LearnerState, supervisor: Supervisor
) -> Iterator[LocalTrainer | DataParallelTrainer]:
    """Start all of the job's processes from `state`, and stop them on exit."""
    config, topology = job.config, job.topology
    create_rank = partial(_create_local_trainer, job)
    with ExitStack() as stack:
        stack.enter_context(closing(supervisor))
        match topology.trainer:
            case "local":
                if topology.sampler == "serial":
                    stack.enter_context(supervisor.supervise_local_envs(EnvGroup.step))
                yield stack.enter_context(create_rank(state, SingleProcessGroup(), supervisor, 0))
            case "shared_memory":
                shared = SharedMemoryRendezvous(topology.world_size)
                yield DataParallelTrainer(create_rank, state, supervisor, shared)
            case "distributed":
                files = DistributedRendezvous(topology.world_size, config.device, config.run_dir)
                stack.callback(files.close)
                stack.callback(supervisor.close)  # the learners must stop first
                yield DataParallelTrainer(create_rank, state, supervisor, files)


@contextmanager
def _create_local_trainer(
    job: TrainingJob, state: LearnerState, peers: ProcessGroup, supervisor: Supervisor, attempt: int
) -> Iterator[LocalTrainer]:
    """Create one rank's learner, with the sampler for its shard of the envs."""
    job.configure_process(SeedStream.LEARNER, peers.rank, core_count=job.topology.cores_per_learner)
    learner = job.create_learner(peers)
    learner.load_state_dict(state)
    with ExitStack() as stack:
        if isinstance(learner.algorithm, Delegating):
            make_actor = partial(job.create_worker_actor, SeedStream.ALGORITHM_WORKER, peers.rank)
            sibling = stack.enter_context(closing(supervisor.create_sibling()))
            learner.algorithm.start_workers(sibling, make_actor)
        sampler = _create_sampler(job, learner.algorithm, peers, supervisor, attempt, stack)
        yield LocalTrainer(job.config, learner, stack.enter_context(closing(sampler)))


def _create_sampler(
    job: TrainingJob,
    algorithm: Algorithm,
    peers: ProcessGroup,
    supervisor: Supervisor,
    attempt: int,
    stack: ExitStack,
) -> Sampler:
    config, topology, shard = job.config, job.topology, job.get_env_shard(peers)
    match topology.sampler:
        case "serial":
            sampler = SerialSampler(
                algorithm.actor, job.spec, job.make_envs, job.get_env_seeds(attempt)[shard],
                config.rollout, first_env=shard.start, envs_on_device=config.backend == "cuda",
                on_step=supervisor.poll_workers,
            )  # fmt: skip
            sampler.publish_weights(algorithm.version)
            return sampler
        case "parallel":
            worker_count = len(range(peers.rank, topology.worker_count or 1, peers.world_size))
            layout = topology.get_layout(config, shard.stop - shard.start, worker_count)
            return job.create_parallel_sampler(
                algorithm.actor, algorithm.version, layout, shard.start, worker_count, supervisor
            )
        case "ray":  # an optional dependency
            from asyncrl.runner.cluster.connection import connect_to_ray
            from asyncrl.runner.cluster.ray_sampler import RaySampler

            stack.enter_context(connect_to_ray(str(config.ray), topology.core_count))
            return RaySampler(job, supervisor, algorithm)
