"""Runs an actor on a batch of envs, without training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from asyncrl.parallel.heartbeat import worker_context
from asyncrl.protocols import Actor, DeferringVecEnv, EnvFactory, VecEnv
from asyncrl.spec import (
    AGENT_REWARDS,
    DONE,
    SKIPPED,
    TERMINATED,
    Arrays,
    allocate_arrays,
    get_raw_rewards,
)
from asyncrl.utils.global_random import seed_global_generators
from asyncrl.utils.tensors import allocate_tensors, as_tensors
from asyncrl.utils.torch_setup import configure_torch, preserve_torch_state

_STEPS_PER_READ = 32  # for envs on the actor's device; each read synchronizes with it


class EpisodeResults(NamedTuple):
    """The results of N episodes."""

    returns: np.ndarray  # [N]
    lengths: np.ndarray  # [N]
    is_complete: np.ndarray  # [N]; false if `max_steps` was reached before the env was done
    agent_returns: np.ndarray  # [N, agents], for a multi-agent env


@contextmanager
def deterministic_context(seed: int) -> Iterator[None]:
    """Seed all global generators, and use one thread: float sums depend on the thread count."""
    with preserve_torch_state():
        configure_torch(1, int(seed), "fp32")
        seed_global_generators(seed)
        yield


def iterate_steps(
    actor: Actor,
    envs: VecEnv,
    seeds: np.ndarray,
    greedy: bool = False,
    envs_on_device: bool = False,
) -> Iterator[Arrays]:
    """Step `envs` indefinitely, and yield the actor's input after the reset and after each step.

    The same dict of [N, ...] tensors is yielded each time, for [N] `seeds`. The envs' fields are on
    the host unless `envs_on_device`.
    """
    device, spec = next(actor.model.parameters()).device, envs.spec
    if envs_on_device:
        buffers = allocate_tensors(spec.fields, len(seeds), device)
    else:
        buffers = allocate_arrays(spec.fields, len(seeds))
    envs.reset(seeds, buffers)
    buffers["done_flags"][:] = TERMINATED
    step = as_tensors(buffers) | {"state": torch.zeros(len(seeds), actor.state_size, device=device)}
    input_names = [*spec.step_fields, "state"]
    while True:
        yield step
        with torch.inference_mode():  # excludes the envs, which may use autograd
            inputs = {name: step[name].to(device) for name in input_names}
            records, step["state"] = actor.act(inputs, greedy)
        for name in spec.actions:
            step[name].copy_(records[name])
        worker_context.get().set_initialized(True)
        envs.step(buffers, buffers)


def run_episodes(
    actor: Actor,
    make_envs: EnvFactory,
    seeds: np.ndarray,
    greedy: bool,
    max_steps: int,
    envs_on_device: bool = False,
    closes_envs: bool = True,
) -> EpisodeResults:
    """Run exactly one episode per seed. Taking the first N to finish would favor short episodes."""
    returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
    is_running, is_complete = np.ones(len(seeds), bool), np.zeros(len(seeds), bool)
    worker_context.get().set_initialized(False)
    with deterministic_context(seeds[0]), ExitStack() as stack:
        envs = make_envs(len(seeds))
        if closes_envs:
            stack.callback(envs.close)
        agent_returns = np.zeros((len(seeds), len(envs.spec.agents)))
        steps = islice(iterate_steps(actor, envs, seeds, greedy, envs_on_device), 1, None)
        for step in _read_outcomes(steps, envs) if envs_on_device else steps:
            done_flags = step["done_flags"].numpy()
            valid_mask = is_running & (done_flags & SKIPPED == 0)
            returns += get_raw_rewards(step).numpy() * valid_mask
            if AGENT_REWARDS in step:
                agent_returns += step[AGENT_REWARDS].numpy() * valid_mask[:, None]
            lengths += valid_mask
            is_complete |= valid_mask & (done_flags & DONE > 0)
            is_running = ~is_complete & (lengths < max_steps)
            if not is_running.any():
                break
    return EpisodeResults(returns, lengths, is_complete, agent_returns)


def _read_outcomes(steps: Iterator[Arrays], envs: VecEnv) -> Iterator[Arrays]:
    """Yield each step's rewards and done flags on the host, running `envs` ahead of the caller."""
    outcomes = ((get_raw_rewards(step).clone(), step["done_flags"].clone()) for step in steps)
    while window := list(islice(outcomes, _STEPS_PER_READ)):
        if isinstance(envs, DeferringVecEnv):
            envs.flush_steps()
        rewards, done_flags = (torch.stack(column).cpu() for column in zip(*window, strict=True))
        for index in range(len(window)):
            yield {"reward": rewards[index], "done_flags": done_flags[index]}
