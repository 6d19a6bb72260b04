"""Decides which processes step envs, run inference and learn.

serial      One process does all three in turn.
sync, CPU   Every worker is such a process with a shard of the envs, and they all-reduce gradients.
sync, GPU   Rollout workers and an inference worker, which wait while the learner updates.
async       The same with twice the slots, so that they sample while the learner updates.

With `--learners`, each learner has such a sampler for its shard. With `--ray`, each node has an
async one.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from asyncrl.config import Config
from asyncrl.errors import OptionError, require_extra
from asyncrl.sampler.layout import Layout

type Mode = Literal["async", "sync", "serial"]

_MIN_ENVS_PER_WORKER = 4  # with fewer, a process costs more than it saves


@dataclass(frozen=True)
class Topology:
    """The process layout of a run.

    Attributes:
        trainer: `local` learns in the root process. The others are data-parallel, and name the
            all-reduce implementation.
        sampler: Each learner's sampler.
        world_size: The number of processes that learn.
        worker_count: The number of processes that step envs. With Ray, it is per node and optional.
        core_count: The cores that the run may use on this machine.
        env_multiple: Every shard and env group has a multiple of this many envs.
    """

    mode: Mode
    trainer: Literal["local", "shared_memory", "distributed"]
    sampler: Literal["serial", "parallel", "ray"]
    world_size: int
    worker_count: int | None
    core_count: int
    env_multiple: int

    @property
    def cores_per_learner(self) -> int:
        reserved = 0 if self.sampler == "serial" else (self.worker_count or 1) + self.world_size
        return (self.core_count - reserved) // self.world_size

    def get_layout(self, config: Config, env_count: int, worker_count: int) -> Layout:
        """Return the buffer layout of one sampler with `env_count` envs."""
        if self.sampler == "serial":
            return Layout(1, env_count, config.rollout, slot_count=1)
        # Groups have equal sizes, so that any can share a batch. Workers may differ by one group.
        max_groups = env_count // self.env_multiple
        min_groups = min(worker_count * config.ring, max_groups)
        group_count = next(n for n in range(min_groups, max_groups + 1) if max_groups % n == 0)
        slot_count = 2 * group_count if self.mode == "async" else group_count
        return Layout(group_count, env_count // group_count, config.rollout, slot_count)


def resolve_topology(config: Config, core_count: int, env_multiple: int) -> Topology:
    """`config` must have a resolved device and backend."""
    learners, max_shards = config.learners, config.envs // env_multiple
    max_learners = min(max_shards, config.minibatch // config.sequence_length)
    if learners > 1:
        _validate_learners(config, max_learners, env_multiple)
    if config.ray:
        _validate_ray(config)
        return Topology("async", "local", "ray", 1, config.workers, core_count, env_multiple)

    has_gpu = config.device == "cuda"
    mode: Mode = ("async" if has_gpu else "sync") if config.mode == "auto" else config.mode
    sampler: Literal["serial", "parallel"] = "serial"
    if config.backend == "cuda":
        if config.mode == "async" or (config.workers or learners) != learners:
            raise OptionError("--backend cuda runs in the learner; omit --mode and --workers")
        mode, max_workers, default_workers = "sync" if learners > 1 else "serial", learners, 1
    elif mode == "serial":
        max_workers, default_workers = 1, 1
    elif mode == "sync" and not has_gpu:
        if learners > 1 and config.workers not in (None, learners):
            raise OptionError("in sync mode on a CPU the learners step the envs; omit --workers")
        max_workers, default_workers = max_learners, learners if learners > 1 else core_count
    else:  # without a GPU, inference and learning need most of the cores
        sampler, max_workers = "parallel", max_shards
        default_workers = core_count if has_gpu else max(1, core_count // 4)
    if (config.workers or 1) > max_workers:
        raise OptionError(
            f"--workers can be at most {max_workers} with these sizes and --mode {mode}"
        )
    if (config.workers or learners) < learners:
        raise OptionError(f"--learners {learners} needs at least as many --workers")
    default_workers = min(max_workers, default_workers, max(2, config.envs // _MIN_ENVS_PER_WORKER))
    workers = config.workers or max(default_workers, learners)

    if learners > 1:
        return Topology(mode, "distributed", sampler, learners, workers, core_count, env_multiple)
    if mode == "sync" and sampler == "serial":
        return Topology(mode, "shared_memory", sampler, workers, workers, core_count, env_multiple)
    return Topology(mode, "local", sampler, 1, workers, core_count, env_multiple)


def _validate_ray(config: Config) -> None:
    require_extra("--ray", "ray", "ray")
    conflicts = {
        f"--mode {config.mode}": config.mode not in ("auto", "async"),
        "--backend cuda": config.backend == "cuda",
        "--learners": config.learners > 1,
    }
    for flag, is_set in conflicts.items():
        if is_set:
            raise OptionError(f"--ray cannot be combined with {flag}")


def _validate_learners(config: Config, max_learners: int, env_multiple: int) -> None:
    if config.mode == "serial":
        raise OptionError("--mode serial is one process, so it needs --learners 1")
    if config.learners > max_learners:  # every learner needs a sequence in every minibatch
        raise OptionError(f"--learners can be at most {max_learners} with these sizes")
    if config.device != "cuda":
        return
    if config.learners > (count := torch.cuda.device_count()):
        raise OptionError(f"--learners {config.learners} needs as many GPUs; torch finds {count}")
    # NCCL needs all ranks to capture their CUDA graphs at the same call, so shapes must be equal.
    units = {"envs": math.lcm(env_multiple, config.rotation), "minibatch": config.sequence_length}
    for name, unit in units.items():
        if getattr(config, name) % (multiple := unit * config.learners):
            raise OptionError(
                f"on {config.learners} GPUs, --{name} must be a multiple of {multiple}"
            )
