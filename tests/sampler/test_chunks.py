"""The contents of the chunks that each sampler passes to the learner."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from helpers import create_test_trainer, mark_slow
from torch.testing import assert_close
from toy_envs import CounterEnv, is_first_call

from asyncrl.learner.batchers import Batch
from asyncrl.sampler import batched_inference
from asyncrl.spec import DONE, TRUNCATED

NEXT_TIMESTEP_FIELDS = {"done_flags", "final_value"}  # those of step t are at timestep t + 1


@pytest.fixture(params=["serial", "async", "indexed"])
def mode(request, monkeypatch):
    if request.param == "indexed":  # the GPU's addressing of rows, on any device
        monkeypatch.setattr(batched_inference, "HostInference", batched_inference.DeviceInference)
    return "serial" if request.param == "indexed" else request.param


def collect_trajectories(sampler, chunk_count):
    """Return each env group's [steps, B, ...] fields, concatenated over its chunks."""
    segments = defaultdict(lambda: defaultdict(list))
    for _ in range(chunk_count):
        chunk = sampler.acquire_chunk()
        batch = Batch(chunk.storage, chunk.row_indices)
        for name in chunk.storage:
            values = batch[name][1:] if name in NEXT_TIMESTEP_FIELDS else batch[name][:-1]
            segments[chunk.env_slice.start][name].append(values.cpu())
        chunk.release()
    return [{name: torch.cat(group[name]) for name in group} for group in segments.values()]


def test_chunks_neither_repeat_nor_skip_a_step(device, mode):
    with create_test_trainer(CounterEnv, mode=mode, device=device) as (_, sampler):
        for trajectory in collect_trajectories(sampler, 12):
            for observations in trajectory["obs"][..., 0].t().tolist():
                assert observations == [step % 3 for step in range(len(observations))]


@pytest.mark.parametrize("length", [mark_slow(7), 8])  # ends inside a chunk, and at its boundary
def test_values_equal_those_of_one_continuous_lstm_pass(device, mode, length):
    options = {"core": "lstm", "mode": mode, "device": device, "previous_action": True}
    with create_test_trainer(partial(CounterEnv, length), **options) as (learner, sampler):
        actor = learner.algorithm.actor
        for trajectory in collect_trajectories(sampler, 12):
            step_count, env_count = trajectory["obs"].shape[:2]
            for start in range(0, step_count - length + 1, length):
                state, values = torch.zeros(env_count, actor.state_size, device=device), []
                for timestep in range(length + 1):  # the last is the final observation
                    step = {
                        "obs": torch.full((env_count, 1), float(timestep), device=device),
                        "done_flags": torch.zeros(env_count, dtype=torch.uint8, device=device),
                    }
                    _, value, core_state = actor.model(step | {"state": state})
                    values.append(value.cpu())
                    action = trajectory["action"][start + min(timestep, length - 1)].to(device)
                    state = actor.model.build_next_state(core_state, {"action": action})
                last = start + length - 1
                assert (trajectory["done_flags"][last] == TRUNCATED).all()
                assert_close(trajectory["value"][start : last + 1], torch.stack(values[:-1]))
                assert_close(trajectory["final_value"][last], values[-1])


def test_env_receives_recorded_action(device, mode):
    class EchoEnv(CounterEnv):
        def step(self, action):
            self.count[:] = action
            return self.count, 0.0, False, False, {}

    with create_test_trainer(EchoEnv, mode=mode, device=device) as (_, sampler):
        for trajectory in collect_trajectories(sampler, 12):
            assert trajectory["action"].unique().tolist() == [0, 1, 2]
            assert torch.equal(trajectory["obs"][1:, :, 0].long(), trajectory["action"][:-1])


def test_partial_chunk_is_discarded_when_env_raises():
    class RaiseOnceEnv(CounterEnv):
        def step(self, action):
            if self.count[0] == 12 and is_first_call():
                raise ZeroDivisionError
            return super().step(action)

    with create_test_trainer(partial(RaiseOnceEnv, 20)) as (_, sampler):
        for _ in range(6):
            chunk = sampler.acquire_chunk()
            batch = Batch(chunk.storage, chunk.row_indices)
            observations, is_done = batch["obs"][..., 0], batch["done_flags"] & DONE > 0
            assert (observations[1:] == (observations[:-1] + 1) % 20).all()
            assert (is_done == (observations == 0)).all()
            chunk.release()
    assert not is_first_call()
