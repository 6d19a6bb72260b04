"""The rollout loop, which steps envs. It imports no torch, so a rollout worker is small."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np

from asyncrl.errors import RunError
from asyncrl.parallel.failures import convert_exit_to_error, describe_exception
from asyncrl.parallel.heartbeat import WorkerFailure, worker_context
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.protocols import DeferringVecEnv, EnvFactory
from asyncrl.sampler.channels import ActionReadyPipe, InferenceRequestQueue
from asyncrl.sampler.layout import Layout
from asyncrl.spec import FINAL_PREFIX, TERMINATED, Arrays, EnvSpec, allocate_arrays
from asyncrl.utils.global_random import seed_global_generators

_NICENESS = 5  # every rollout worker waits for the inference worker, which must have priority


def run_rollout_worker(
    make_envs: EnvFactory,
    seeds: np.ndarray,
    layout: Layout,
    group_indices: Sequence[int],
    step_buffer: SharedArrays,
    ready_groups: ActionReadyPipe,
    requests: InferenceRequestQueue,
    busy_seconds: SharedArrays,
) -> None:
    """Step each group when its actions are ready, then request its next actions.

    `seeds` is [len(group_indices), group_size].
    """
    os.nice(_NICENESS)
    if isinstance(make_envs, PickledCallable):  # the env's module may import torch, to be seeded
        make_envs = make_envs.unpickle()
    groups: dict[int, EnvGroup] = {}
    env_seconds, send_heartbeat = busy_seconds.arrays["envs"], worker_context.get().send_heartbeat
    with ExitStack() as stack:
        for index, group_seeds in zip(group_indices, seeds, strict=True):
            views = layout.get_views(step_buffer.arrays, index)
            group = EnvGroup(make_envs, group_seeds, views, seeds_torch=True)
            groups[index] = stack.enter_context(closing(group))
            requests.put(index, is_continuation=False)
        while True:
            send_heartbeat()
            for index in ready_groups.get_all():
                start = time.perf_counter()
                requests.put(index, is_continuation=groups[index].step())
                env_seconds[index] += time.perf_counter() - start


class EnvGroup:
    """B envs that step together, reading and writing their [B, ...] views of the step buffer.

    It seeds the global generators, which envs may draw from: torch's only with `seeds_torch`,
    because a learner in the same process has already seeded that.
    """

    def __init__(
        self,
        make_envs: EnvFactory,
        seeds: np.ndarray,
        step_buffer: Arrays,
        seeds_torch: bool = False,
    ) -> None:
        self._make_envs, self._seeds, self._step_buffer = make_envs, seeds, step_buffer
        self._context, self._seeds_torch = worker_context.get(), seeds_torch
        self._create_envs()

    def step(self) -> bool:
        """Return False if an env raised. The buffer then has the first observations of new envs."""
        self._context.set_initialized(True)
        try:
            self._envs.step(self._step_buffer, self._step_buffer)
        except RunError:  # new envs would fail in the same way
            raise
        except (Exception, SystemExit) as error:
            cause = describe_exception(error)
        else:
            self._step_count += 1
            return True
        self._context.send_message(WorkerFailure(cause, step_count=self._step_count))
        with suppress(Exception, SystemExit):
            self._envs.close()
        self._seeds = derive_retry_seeds(self._seeds, attempt=0)
        self._create_envs()
        return False

    def flush_steps(self) -> None:
        """Call it before the steps so far are used for training."""
        if isinstance(self._envs, DeferringVecEnv):
            self._envs.flush_steps()

    def close(self) -> None:
        self._envs.close()

    def _create_envs(self) -> None:
        self._context.set_initialized(False)
        self._step_count, seed = 0, int(self._seeds[0])
        seed_global_generators(seed, include_torch=self._seeds_torch)
        with convert_exit_to_error("the env"):
            self._envs = self._make_envs(len(self._seeds))
            # A constructor may have imported torch, or seeded every worker's generators alike.
            seed_global_generators(seed + 1, include_torch=self._seeds_torch)
            self._envs.reset(self._seeds, self._step_buffer)
        self._step_buffer["reward"][:] = 0
        self._step_buffer["done_flags"][:] = TERMINATED  # resets the actor's recurrent state
        for name, array in self._step_buffer.items():
            if name.startswith(FINAL_PREFIX):  # the actor evaluates all rows; 0 may be out of range
                array[:] = self._step_buffer[name.removeprefix(FINAL_PREFIX)]


def validate_env_creation(make_envs: EnvFactory, seeds: np.ndarray, spec: EnvSpec) -> None:
    EnvGroup(make_envs, seeds, allocate_arrays(spec.fields, len(seeds))).close()


def derive_retry_seeds(seeds: np.ndarray, attempt: int) -> np.ndarray:
    """Return new seeds, so that restarted envs do not repeat the episodes that caused a failure."""
    sequence = np.random.SeedSequence(seeds.tolist(), spawn_key=(attempt,))
    return sequence.generate_state(len(seeds), np.uint64)
