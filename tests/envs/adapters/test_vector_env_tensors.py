"""`VectorEnvAdapter` with tensors as buffers, compared with NumPy arrays."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from toy_envs import NoiseEnv
from toy_tensor_envs import StaggeredEnv, TransferRecorder, forbid_cuda_synchronization

from asyncrl.envs.adapters.vector_env import VectorEnvAdapter
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import RunError
from asyncrl.loggers.metrics import InfoMetrics
from asyncrl.parallel.heartbeat import worker_context
from asyncrl.spec import FINAL_PREFIX, TRUNCATED, allocate_arrays
from asyncrl.utils.tensors import allocate_tensors, as_tensors

ENV_COUNT = 4
AUTORESET_MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def start_adapter(env, buffer_device, send_message=lambda _: None, **env_kwargs):
    """Return a reset adapter and its buffers, which are arrays if `buffer_device` is None."""
    resolved_env = resolve_env(env, env_kwargs)
    token = worker_context.set(replace(worker_context.get(), send_message=send_message))
    try:
        envs, fields = resolved_env.backends["gymnasium"](ENV_COUNT), resolved_env.spec.fields
        allocate = partial(allocate_tensors, device=buffer_device)
        buffers = (allocate if buffer_device else allocate_arrays)(fields, ENV_COUNT)
        envs.reset(generate_seeds(0, ENV_COUNT), buffers)
    finally:
        worker_context.reset(token)
    return envs, buffers


def record_steps(env, buffer_device, **env_kwargs):
    """Return the buffers after each of 16 steps, and the means of `info`."""
    metrics, steps, generator = InfoMetrics(), [], torch.Generator().manual_seed(0)
    envs, buffers = start_adapter(env, buffer_device, metrics.add_sums, **env_kwargs)
    tensors = as_tensors(buffers)
    for _ in range(16):  # the host reports `info` at each power of 2
        for name in envs.spec.actions:
            tensors[name].copy_(torch.rand(tensors[name].shape, generator=generator) * 3)
        envs.step(buffers, buffers)
        step = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        is_truncated = step["done_flags"] == TRUNCATED
        steps.append(step | {name: step[name][is_truncated] for name in envs.spec.final_fields})
    envs.flush_steps()
    return steps, metrics.pop_means()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("mask_location", ["observation", "info"])
def test_steps_and_info_equal_those_with_arrays(device, mode, mask_location, caplog):
    env_kwargs = {"device": device, "mode": mode, "mask_location": mask_location, "is_mixed": True}
    expected_steps, expected_means = record_steps(StaggeredEnv, None, **env_kwargs)
    actual_steps, actual_means = record_steps(StaggeredEnv, device, **env_kwargs)
    assert_close(actual_steps, expected_steps)
    assert actual_means == pytest.approx(expected_means)
    assert {"info/even", "final_info/age", "final_info/log/step"} < actual_means.keys()
    assert any(len(step[FINAL_PREFIX + "obs.action_mask"]) for step in actual_steps)
    assert caplog.text.count("each step waits for the GPU") == (mode == AutoresetMode.DISABLED)


def test_object_arrays_are_written_and_announced_once(device, caplog):
    class UnmaskedStepEnv(NoiseEnv):
        def step(self, action):
            return super().step(np.flatnonzero(self.mask)[0])

    def make_env(num_envs):
        make_single = partial(UnmaskedStepEnv, masked="observation", length=3)
        return SyncVectorEnv([make_single] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)

    assert_close(record_steps(make_env, device), record_steps(make_env, None))
    assert caplog.text.count("waits for the GPU, because final_obs is an object array") == 1


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("mask_location", ["observation", "info"])
def test_step_transfers_nothing(device, mode, mask_location):
    env_kwargs = {"device": device, "mode": mode, "mask_location": mask_location, "is_mixed": True}
    envs, buffers = start_adapter(StaggeredEnv, device, **env_kwargs)
    envs.step(buffers, buffers)
    with TransferRecorder() as recorder:
        with forbid_cuda_synchronization() if device == "cuda" else nullcontext():
            for _ in range(6):
                envs.step(buffers, buffers)
        assert recorder.calls == []
        envs.flush_steps()
        assert recorder.calls == ["tolist", "tolist"]  # the checks, and the sums of `info`


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.slow
def test_step_runs_on_tensors_without_data(mode, monkeypatch):
    """Fake tensors reject mixed devices and every read."""
    env_kwargs = {"mode": mode, "mask_location": "info", "is_mixed": True}
    spec = resolve_env(StaggeredEnv, env_kwargs).spec
    monkeypatch.setattr(VectorEnvAdapter, "flush_steps", lambda _: None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        make_env = partial(StaggeredEnv, device="cuda", **env_kwargs)
        envs = VectorEnvAdapter("test", make_env, spec, 0, ENV_COUNT)
        buffers = allocate_tensors(spec.fields, ENV_COUNT, "cuda")
        envs.reset(generate_seeds(0, ENV_COUNT), buffers)
        envs.step(buffers, buffers)


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("reward", "step 3: reward is NaN or infinite"),
        ("position", "step 3: obs.position is NaN or infinite"),
        ("parity", "step 3: obs.parity is outside its space"),
        ("final_obs", "step 4: final_obs.position is NaN or infinite"),
    ],
)
def test_first_invalid_value_is_reported_and_never_stored(device, fault, expected_message):
    env_kwargs = {"device": device, "fault": fault, "is_mixed": True}
    with pytest.raises(RunError, match=expected_message):
        record_steps(StaggeredEnv, None, **env_kwargs)
    envs, buffers = start_adapter(StaggeredEnv, device, **env_kwargs)
    for _ in range(6):
        envs.step(buffers, buffers)
        assert all(tensor.isfinite().all() for tensor in buffers.values())
        assert set(buffers["obs.parity"].tolist()) <= {5, 6}
    with pytest.raises(RunError, match=expected_message):
        envs.flush_steps()


def test_invalid_value_is_reported_instead_of_later_exception():
    class RaiseAfterNanEnv(StaggeredEnv):
        def step(self, actions):
            if self.step_count == 4:
                raise gymnasium.error.Error
            return super().step(actions)

    with pytest.raises(RunError, match="step 3: reward is NaN"):
        record_steps(partial(RaiseAfterNanEnv, fault="reward"), "cpu")


def test_invalid_observation_is_reported_by_reset():
    with pytest.raises(RunError, match=r"step 0: obs\.parity is outside its space"):
        start_adapter(StaggeredEnv, "cpu", fault="parity", fault_step=0, is_mixed=True)
