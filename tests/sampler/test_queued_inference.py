"""Rollouts with `envs_on_device`, which the host queues without reading their results."""

from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import create_test_trainer, mark_slow
from torch.testing import assert_close
from toy_tensor_envs import StaggeredEnv, TransferRecorder, forbid_cuda_synchronization

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import RunError
from asyncrl.sampler.serial_sampler import SerialSampler
from asyncrl.spec import FINAL_PREFIX, TRUNCATED

ENV_COUNT, ROLLOUT_LENGTH = 4, 8


@contextmanager
def create_samplers(env_kwargs, device="cpu", **options):
    """Yield an actor, and a function that creates a sampler for it."""
    env_kwargs = env_kwargs | {"device": device}
    env, seeds = resolve_env(StaggeredEnv, env_kwargs), generate_seeds(0, ENV_COUNT)
    with ExitStack() as stack:
        trainer = create_test_trainer(StaggeredEnv, env_kwargs, device=device, **options)
        actor = stack.enter_context(trainer)[0].algorithm.actor
        arguments = actor, env.spec, env.backends["gymnasium"], seeds, ROLLOUT_LENGTH

        def create_sampler(**keywords):
            return stack.enter_context(closing(SerialSampler(*arguments, **keywords)))

        yield actor, create_sampler


def collect_chunks(sampler, chunk_count):
    chunks = []
    for _ in range(chunk_count):
        chunk = sampler.acquire_chunk()
        chunks.append({name: view.clone() for name, view in chunk.get_views().items()})
        chunk.release()
    return chunks


@pytest.mark.parametrize(
    ("env_kwargs", "options"),
    [
        ({}, {"core": "lstm", "previous_action": True, "previous_reward": True}),
        ({"mode": AutoresetMode.NEXT_STEP, "mask_location": "info"}, {"core": "gru"}),
        ({}, {"policies": 2}),
        ({"fault": "raise", "fault_step": 13}, {"core": "lstm"}),
        mark_slow({}, {"algo": "apex"}),
    ],
)
def test_chunks_equal_those_of_host_envs(device, env_kwargs, options):
    with create_samplers(env_kwargs, device, **options) as (actor, create_sampler):
        actor.act = partial(actor.act, greedy=True)
        for parameter in actor.model.parameters():
            parameter.data.normal_(0, 0.3)
        expected_chunks = collect_chunks(create_sampler(), 5)
        actual_chunks = collect_chunks(create_sampler(envs_on_device=True), 5)
    truncation_masks = torch.stack([c["done_flags"][1:] == TRUNCATED for c in expected_chunks])
    assert truncation_masks[:, -1].any()  # at a chunk's boundary
    assert truncation_masks.sum(1).max() > 1  # several of one env in a chunk
    for actual, expected, mask in zip(
        actual_chunks, expected_chunks, truncation_masks, strict=True
    ):
        for name, values in actual.items():
            assert values.isfinite().all()
            if name.startswith(FINAL_PREFIX):
                assert_close(values[1:][mask], expected[name][1:][mask])
            else:
                assert_close(values, expected[name])


def test_actor_without_final_fields_is_sampled():
    with create_samplers({}, algo="es") as (_, create_sampler):
        (expected,) = collect_chunks(create_sampler(), 1)
        assert_close(collect_chunks(create_sampler(envs_on_device=True), 1), [expected])


@pytest.mark.parametrize(("length", "expected_batch_count"), [(100, 1), (5, 1), (2, 4)])
def test_final_batch_count_is_maximum_truncation_count(length, expected_batch_count):
    with create_samplers({"length": length}) as (actor, create_sampler):
        evaluate, steps = actor.evaluate_final_observation, []
        actor.evaluate_final_observation = lambda step: steps.append(step) or evaluate(step)
        collect_chunks(create_sampler(envs_on_device=True), 1)
    assert len(steps) == expected_batch_count


@pytest.mark.parametrize("envs_on_device", [False, True])
def test_only_host_envs_transfer_data_before_last_timestep(envs_on_device):
    recorder, transfer_counts = TransferRecorder(), []
    with create_samplers({"mask_location": "info"}, core="lstm") as (actor, create_sampler):
        sampler, act = create_sampler(envs_on_device=envs_on_device), actor.act
        collect_chunks(sampler, 1)  # uploads the indices
        actor.act = lambda step: transfer_counts.append(len(recorder.calls)) or act(step)
        with recorder:
            sampler.acquire_chunk()
    assert len(transfer_counts) == ROLLOUT_LENGTH + 1
    assert (transfer_counts[-1] == 0) == envs_on_device


@pytest.mark.gpu
def test_rollout_does_not_synchronize_before_last_timestep():
    timesteps = []

    def forbid_synchronization_in_fifth_rollout():  # the earlier ones capture the graphs
        rollout_index, timestep = divmod(len(timesteps), ROLLOUT_LENGTH + 1)
        timesteps.append(timestep)
        if (rollout_index, timestep) == (4, 0):
            stack.enter_context(forbid_cuda_synchronization())
        elif timestep == ROLLOUT_LENGTH:
            stack.close()

    env_kwargs = {"mask_location": "info", "is_mixed": True}
    with create_samplers(env_kwargs, "cuda", core="lstm") as (_, create), ExitStack() as stack:
        sampler = create(envs_on_device=True, on_step=forbid_synchronization_in_fifth_rollout)
        collect_chunks(sampler, 5)
    assert len(timesteps) == 5 * (ROLLOUT_LENGTH + 1)


def test_invalid_step_raises_before_chunk_is_returned(device):
    env_kwargs = {"fault": "position", "fault_step": ROLLOUT_LENGTH}
    with create_samplers(env_kwargs, device) as (_, create_sampler):
        sampler = create_sampler(envs_on_device=True)
        with pytest.raises(RunError, match=r"step 8: (final_)?obs\.position is NaN or infinite"):
            sampler.acquire_chunk()


def test_on_step_interrupts_rollout():
    def interrupt():
        raise KeyboardInterrupt

    with create_samplers({}) as (_, create_sampler), pytest.raises(KeyboardInterrupt):
        create_sampler(envs_on_device=True, on_step=interrupt).acquire_chunk()


def test_rows_without_truncation_have_valid_final_observations():
    with create_samplers({"is_mixed": True, "length": 100}) as (actor, create_sampler):
        evaluate, steps = actor.evaluate_final_observation, []
        actor.evaluate_final_observation = lambda step: steps.append(step) or evaluate(step)
        collect_chunks(create_sampler(envs_on_device=True), 1)
    assert steps[0]["obs.parity"].tolist() == [5] * ENV_COUNT  # 0 is outside its space
