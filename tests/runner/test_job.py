"""The check of GPU memory before a run starts."""

from dataclasses import replace

import pytest
import torch

from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.spec import get_row_bytes

pytestmark = pytest.mark.usefixtures("fake_gpus")

MINIGRID = "MiniGrid-Empty-5x5-v0"


def create_gpu_job(env_name=MINIGRID, **options):
    env = resolve_env(env_name, {})
    config, topology, _ = resolve_config({"env": env_name, "device": "cuda"} | options, env, 2)
    return TrainingJob.from_env(config, topology, env)


def estimate_gpu_bytes(job):
    cpu_job = replace(job, config=replace(job.config, device="cpu", precision="fp32"))
    learner = cpu_job.create_learner(SingleProcessGroup())
    return job.estimate_buffer_bytes(learner.algorithm, learner.state_dict())["cuda"]


def test_run_starts_only_if_estimate_fits_free_gpu_memory(monkeypatch):
    job = create_gpu_job("CartPole-v1")
    required_bytes = estimate_gpu_bytes(job)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (required_bytes, 10**12))
    assert job.create_initial_state(None)["steps"] == 0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (required_bytes - 1, 10**12))
    with pytest.raises(OptionError, match=r"need 100\.\d MB of GPU memory, and 100\.\d MB is free"):
        job.create_initial_state(None)


def test_cuda_backend_adds_env_states_assets_step_buffer_and_saved_inputs():
    pytest.importorskip("numba_cuda")
    cuda, native = (create_gpu_job(backend=name, mode="serial") for name in ("cuda", "native"))
    simulator = resolve_env(MINIGRID, {}).make_simulator()
    env_bytes = simulator.initial_state.itemsize + get_row_bytes(simulator.spec.fields)
    env_bytes += (cuda.config.rollout + 1) * get_row_bytes(simulator.spec.step_fields)
    expected = cuda.config.envs * env_bytes + simulator.assets.nbytes
    assert estimate_gpu_bytes(cuda) - estimate_gpu_bytes(native) == expected


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"mode": "serial"}, 0),
        ({"mode": "async"}, 1),
        ({"learners": 2}, 4),
        ({"algo": "muzero", "reanalysis_workers": 2}, 3),
    ],
)
def test_each_worker_that_uses_gpu_adds_a_context(options, expected_count):
    assert estimate_gpu_bytes(create_gpu_job("CartPole-v1", **options)) // 10**8 == expected_count
