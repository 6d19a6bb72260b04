"""Rejects sizes that cannot fit in memory, before anything of that size is allocated."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from rich.filesize import decimal
from torch.overrides import TorchFunctionMode

from asyncrl.config import Config
from asyncrl.errors import OptionError
from asyncrl.learner.algorithms import resolve_algorithm
from asyncrl.learner.evolution import Evolution
from asyncrl.learner.multi_agent import get_team_config
from asyncrl.runner.topology import Topology
from asyncrl.runner.unused_options import find_unread_options
from asyncrl.spec import EnvSpec, get_row_bytes
from asyncrl.utils.hardware import get_available_memory, get_free_address_space

MAX_PARAMETERS = 2**29
_BYTES_PER_PARAMETER = 28  # the weight, its gradient and two moments, and the copy of a checkpoint
_BYTES_PER_ACTIVATION = 8  # the value and its gradient
_TORCH_PROCESS_BYTES, _ROLLOUT_PROCESS_BYTES = 120_000_000, 20_000_000  # without shared libraries
_MIN_COUNTED_PARAMETERS = 30_000_000  # counting can take a second, so a smaller network skips it
_MIN_META_ELEMENTS = 2**16


def require_memory(
    subject: str, required_bytes: int, advice: str, device: str = "cpu", gpu_count: int = 1
) -> None:
    """Raise `OptionError` unless `required_bytes` are free. `subject` is a plural noun phrase."""
    if device == "cuda":  # querying another GPU would allocate a context on it
        torch.cuda.empty_cache()  # of earlier runs in this process
        name, free_bytes = "GPU memory", gpu_count * torch.cuda.mem_get_info()[0]
    else:
        name, free_bytes = "memory", min(get_available_memory(), get_free_address_space())
    if required_bytes > free_bytes:
        raise _make_memory_error(subject, required_bytes, free_bytes, advice, name)


def validate_sizes(config: Config, spec: EnvSpec) -> None:
    """Check lower bounds that need no learner. `TrainingJob` checks the learner's buffers later."""
    if config.device == "cpu":
        row_count = config.envs * (config.rollout * config.rotation + 1)
        row_bytes = get_row_bytes(spec.step_fields | spec.action_fields)
        subject = f"the buffers for {config.envs:,} envs x {config.rollout:,} steps"
        require_memory(subject, row_count * row_bytes, "lower --envs or --rollout")
    teams = [(get_team_config(config, team), team.spec) for team in spec.teams]
    copy_count = config.policies * (1 + config.self_play)
    count = sum(_count_parameters(*team, copy_count) for team in teams or [(config, spec)])
    subject = f"the networks' {count:,} parameters"
    advice = "lower --hidden or --core-size, the number of policies or members, or a space's size"
    if count > MAX_PARAMETERS:
        raise OptionError(f"{subject} exceed the limit of {MAX_PARAMETERS:,}; {advice}")
    require_memory(subject, count * _BYTES_PER_PARAMETER, advice)


def validate_process_memory(config: Config, topology: Topology) -> None:
    """Check lower bounds for the processes and for the activations, with a resolved `config`."""
    torch_count = topology.world_size + config.reanalysis_workers
    rollout_count = (topology.worker_count or 0) if topology.sampler == "parallel" else 0
    required_bytes = torch_count * _TORCH_PROCESS_BYTES + rollout_count * _ROLLOUT_PROCESS_BYTES
    if (count := torch_count + rollout_count) > 1 and required_bytes > get_available_memory():
        subject, advice = f"{count:,} processes", "lower --workers or --learners"
        raise _make_memory_error(subject, required_bytes, get_available_memory(), advice)
    if config.device != "cpu":
        return
    read_options = vars(config).keys() - find_unread_options(config)
    if "minibatch" in read_options:
        step_count = config.minibatch * (config.unroll if "unroll" in read_options else 1)
        subject = f"the activations of a minibatch of {config.minibatch:,} steps"
        required_bytes = step_count * sum(config.hidden) * _BYTES_PER_ACTIVATION
        require_memory(subject, required_bytes, "lower --minibatch or --hidden")
    if config.algo == "muzero":
        subject = f"the search trees of {config.envs:,} envs x {config.simulations:,} simulations"
        required_bytes = config.envs * config.simulations * config.hidden[-1] * 4
        require_memory(subject, required_bytes, "lower --envs or --simulations")


def _make_memory_error(
    subject: str, required_bytes: int, free_bytes: int, advice: str, name: str = "memory"
) -> OptionError:
    return OptionError(
        f"{subject} need {decimal(required_bytes)} of {name}, "
        f"and {decimal(free_bytes)} is free; {advice}"
    )


def _count_parameters(config: Config, spec: EnvSpec, copy_count: int) -> int:
    """Count the tensor elements of `copy_count` actors, or return 0 if they are clearly few."""
    leaves = (spec.observations | spec.actions).values()
    size = sum(sum(leaf.counts) if leaf.kind == "categories" else leaf.size for leaf in leaves)
    width = sum(config.hidden) + (0 if config.core == "none" else 4 * config.core_size)
    algorithm, counter = resolve_algorithm(config.algo), _AllocationCounter()
    member_count = config.envs if issubclass(algorithm, Evolution) else 1  # all in one actor
    if copy_count * member_count * width * (width + size * config.atoms) < _MIN_COUNTED_PARAMETERS:
        return 0
    # A constructor may need the values of a meta tensor. The count so far is then a lower bound.
    with torch.random.fork_rng(devices=[]), suppress(Exception), counter:
        algorithm.make_actor(replace(config, device="cpu", precision="fp32"), spec)
    return copy_count * counter.element_count


class _AllocationCounter(TorchFunctionMode):
    """Counts the elements of new tensors, and creates the large ones on the meta device."""

    element_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn):
            tensor = func(*args, **kwargs | {"device": "meta"})
            self.element_count += tensor.numel()
            if tensor.numel() >= _MIN_META_ELEMENTS:
                return tensor
        elif func is torch.Tensor.to and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)
