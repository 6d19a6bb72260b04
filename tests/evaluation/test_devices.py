"""Evaluation with the network or the envs on a GPU."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from toy_envs import CounterEnv, NoiseEnv
from toy_runs import train_run
from toy_tensor_envs import StaggeredEnv, TransferRecorder

from asyncrl.artifacts.checkpoint import restore_actor
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import OptionError, RunError
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.episodes import run_episodes
from asyncrl.evaluation.evaluator import evaluate_checkpoint, select_backend_and_device
from asyncrl.results import evaluation
from asyncrl.results.evaluation import evaluate
from asyncrl.runner.gpu_probe import GpuProbe, GpuSharing
from asyncrl.utils import gpu

IMAGE_SPACE = spaces.Box(0, 255, (24, 24, 3), np.uint8)


def create_resolved_env(kind):
    env = resolve_env(NoiseEnv, {"observations": IMAGE_SPACE} if kind == "images" else {})
    cuda_backends = {"cuda": env.backends["gymnasium"]} if kind == "cuda" else {}
    return replace(env, backends=cuda_backends | env.backends)


def run_staggered_episodes(device, envs_on_device, max_steps=1000, **env_kwargs):
    actor = restore_actor(load_checkpoint("run", "latest"), device)
    make_envs = resolve_env(StaggeredEnv, env_kwargs | {"device": device}).backends["gymnasium"]
    return run_episodes(actor, make_envs, generate_seeds(0, 4), False, max_steps, envs_on_device)


@pytest.mark.parametrize(
    ("has_gpu", "kind", "backend", "device", "expected"),
    [
        (False, "images", "auto", "auto", ("gymnasium", "cpu")),
        (False, "cuda", "auto", "auto", ("gymnasium", "cpu")),
        (True, "vectors", "auto", "auto", ("gymnasium", "cpu")),
        (True, "vectors", "auto", "cuda", ("gymnasium", "cuda")),
        (True, "images", "auto", "auto", ("gymnasium", "cuda")),
        (True, "images", "auto", "cpu", ("gymnasium", "cpu")),
        (True, "cuda", "auto", "auto", ("cuda", "cuda")),
        (True, "cuda", "auto", "cpu", ("gymnasium", "cpu")),
        (True, "cuda", "gymnasium", "auto", ("gymnasium", "cpu")),
    ],
)
def test_select_backend_and_device(
    fake_gpus, monkeypatch, has_gpu, kind, backend, device, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert select_backend_and_device(create_resolved_env(kind), backend, device, 1) == expected


@pytest.mark.parametrize(
    ("episode_count", "expected"), [(127, ("native", "cpu")), (128, ("cuda", "cuda"))]
)
def test_few_episodes_use_cpu_kernels(fake_gpus, episode_count, expected):
    pytest.importorskip("numba_cuda")
    env = resolve_env("MiniGrid-Empty-5x5-v0", {})
    assert select_backend_and_device(env, "auto", "auto", episode_count) == expected


def test_evaluation_names_remedy_for_unusable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "diagnose_missing_gpu", lambda: "update the driver")
    with pytest.raises(OptionError, match="--device cuda: update the driver"):
        select_backend_and_device(create_resolved_env("vectors"), "auto", "cuda", 1)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"device": "cuda"}, "torch finds no GPU"), ({"device": "cdua"}, "did you mean 'cuda'")],
)
def test_evaluate_rejects_unavailable_device(monkeypatch, options, expected_message):
    train_run(CounterEnv)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OptionError, match=expected_message):
        evaluate("run", **options)


@pytest.mark.parametrize(
    ("fault", "expected", "expected_notice"),
    [
        (None, ("cuda", "cuda", 2), ""),
        ("kernels", ("native", "cuda", 2), "Using the native backend: they differ"),
        ("context", ("native", "cuda", 1), "Using --workers 1: a second process cannot"),
        ("device", ("native", "cpu", 2), "Using the CPU: it is broken"),
    ],
)
def test_evaluate_falls_back_from_gpu_faults(
    fake_gpus, monkeypatch, caplog, fault, expected, expected_notice
):
    pytest.importorskip("numba_cuda")
    train_run("MiniGrid-Empty-5x5-v0", backend="gymnasium")
    sharing = GpuSharing.NO_CONTEXT if fault == "context" else GpuSharing.FULL
    monkeypatch.setattr(GpuProbe, "sharing", sharing)
    monkeypatch.setattr(GpuProbe, "diagnose_cuda_envs", lambda *_: fault and "they differ")
    if fault == "device":
        monkeypatch.setattr(gpu, "diagnose_first_operation", lambda: "it is broken")
    evaluate_mock = Mock(
        wraps=lambda *arguments, **_: evaluate_checkpoint(*arguments[:2], 1, backend="gymnasium")
    )
    monkeypatch.setattr(evaluation, "evaluate_checkpoint", evaluate_mock)
    evaluate("run", 128, workers=2)
    options = evaluate_mock.call_args.kwargs
    assert (options["backend"], options["device"], options["process_count"]) == expected
    assert expected_notice in caplog.text


def test_evaluation_during_training_leaves_gpu_unused(monkeypatch):
    checkpoint = load_checkpoint(train_run(NoiseEnv), "latest")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    result = evaluate_checkpoint(checkpoint, create_resolved_env("cuda"), 1)
    assert (result.backend, result.device) == ("gymnasium", "cpu")


@pytest.mark.parametrize(
    ("mode", "max_steps"), [(AutoresetMode.NEXT_STEP, 1000), (AutoresetMode.SAME_STEP, 33)]
)
def test_episodes_equal_those_of_host_envs(device, mode, max_steps):
    train_run(StaggeredEnv, core="lstm")
    actual, expected = (
        run_staggered_episodes(device, envs_on_device, max_steps, mode=mode, length=31)
        for envs_on_device in (True, False)
    )
    np.testing.assert_equal(actual, expected)
    assert actual.lengths.tolist() == [31, 32, 33, min(34, max_steps)]


def test_device_envs_are_read_once_per_window_and_validated():
    train_run(StaggeredEnv)
    with TransferRecorder() as recorder:
        run_staggered_episodes("cpu", True, length=60)
    assert recorder.calls.count("cpu") == 5  # the probe, and two windows' rewards and done flags
    with pytest.raises(RunError, match="step 3: reward is NaN"):
        run_staggered_episodes("cpu", True, fault="reward")


@pytest.mark.gpu
def test_image_policy_runs_on_gpu_with_host_envs():
    def make_env():
        return NoiseEnv(IMAGE_SPACE, length=5)

    train_run(make_env, core="lstm")
    actual, expected = (
        evaluate("run", 4, env=make_env, workers=1, device=device) for device in ("auto", "cpu")
    )
    assert (actual.device, expected.device) == ("cuda", "cpu")
    assert actual.returns == expected.returns  # the rewards do not depend on the actions


@pytest.mark.gpu
@pytest.mark.parametrize("opponent", ["random", "run"])
def test_opponent_runs_on_gpu(opponent):
    train_run("classic/tictactoe-v3")
    result = evaluate("run", 4, opponent=opponent, device="cuda", workers=1)
    assert (result.device, sum(result.outcomes.values())) == ("cuda", 4)
