"""The sampler that runs inference and envs in the learner's process."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np
import torch

from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.protocols import Actor, Chunk, EnvFactory
from asyncrl.sampler.batched_inference import create_inference
from asyncrl.sampler.channels import InferenceRequest
from asyncrl.sampler.inference_worker import InferenceWorker
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.queued_inference import QueuedInference
from asyncrl.sampler.rollout_worker import EnvGroup
from asyncrl.sampler.stage_timer import StageTimer
from asyncrl.spec import EnvSpec
from asyncrl.utils.tensors import allocate_tensors, synchronize_device


class SerialSampler:
    """Collects a chunk on demand. `actor` is the learner's, so there is no policy lag.

    Args:
        seeds: [B] seeds, one per env.
        first_env: The global index of the first env.
        envs_on_device: Whether the envs read and write tensors on the actor's device. The host
            then queues the whole rollout, and waits for the device only at its end.
        on_step: Called before each step. It may raise to interrupt the rollout.
    """

    def __init__(
        self,
        actor: Actor,
        spec: EnvSpec,
        make_envs: EnvFactory,
        seeds: np.ndarray,
        rollout_length: int,
        *,
        first_env: int = 0,
        envs_on_device: bool = False,
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        self._first_env, self._envs_on_device, self._on_step = first_env, envs_on_device, on_step
        self._layout = layout = Layout(1, len(seeds), rollout_length, slot_count=1)
        self._device = device = next(actor.model.parameters()).device
        self._trajectories = allocate_tensors(actor.fields, layout.trajectory_row_count, device)
        self._stack = ExitStack()
        if envs_on_device:
            env_buffer = steps = allocate_tensors(spec.fields, layout.env_count, device)
        else:
            shared = SharedArrays(spec.fields, layout.env_count)
            env_buffer = shared.arrays
            steps = self._stack.enter_context(shared.map_to_device(device))
        create = QueuedInference if envs_on_device else create_inference
        self._inference = create(actor, spec, layout, steps, self._trajectories, first_env)
        done_flags = None if envs_on_device else env_buffer["done_flags"]
        self._worker = InferenceWorker(self._inference, layout, done_flags)
        self._envs = self._stack.enter_context(closing(EnvGroup(make_envs, seeds, env_buffer)))
        self._worker.waiting_groups.append(0)
        self._worker.free_slots.append(0)
        self._timer = StageTimer(use_cuda_events=envs_on_device and device.type == "cuda")

    def acquire_chunk(self) -> Chunk:
        worker, inference, timer = self._worker, self._inference, self._timer
        if not worker.free_slots:
            raise RuntimeError("the previous chunk must be released before the next is acquired")
        requests: list[InferenceRequest] = []
        while not worker.completed_slots:
            self._on_step()
            timer.start_stage("policy")
            with torch.inference_mode():  # not around the envs, which may use autograd
                ready_groups = worker.process_requests(requests)
            if not self._envs_on_device:
                synchronize_device(self._device)
            timer.start_stage("envs")
            requests = [(group, self._envs.step()) for group in ready_groups]
        if isinstance(inference, QueuedInference):
            timer.start_stage("policy")
            with torch.inference_mode():
                inference.finish_rollout()
            timer.start_stage("envs")
            self._envs.flush_steps()
        timer.stop()
        completed, free_slot = worker.completed_slots.popleft(), worker.free_slots.append
        return completed.to_chunk(self._layout, self._trajectories, self._first_env, free_slot)

    def publish_weights(self, version: int) -> None:
        self._worker.set_policy_version(version)

    def get_busy_seconds(self) -> dict[str, float]:
        return dict.fromkeys(("envs", "policy"), 0.0) | self._timer.busy_seconds

    def close(self) -> None:
        self._stack.close()
