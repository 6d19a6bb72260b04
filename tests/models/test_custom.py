"""Custom encoders and cores. The tests import a copy of this file as the module `nets`."""

import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium import spaces
from helpers import create_test_trainer
from torch import nn
from torch.testing import assert_close
from toy_envs import NoiseEnv, RecallEnv

import asyncrl
from asyncrl.config import Config
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.learner.batchers import Batch
from asyncrl.models.custom import CustomEncoder
from asyncrl.models.validation import validate_model
from asyncrl.options import validate_options
from asyncrl.results.evaluation import evaluate
from asyncrl.spec import Leaf
from asyncrl.utils.torch_setup import has_native_bf16


@pytest.fixture(autouse=True)
def _copy_module_to_working_directory(monkeypatch):
    shutil.copy(__file__, "nets.py")
    monkeypatch.setattr(sys, "path", sys.path.copy())


class EdgeCaseEncoder(nn.Module):
    """Has lazy, frozen, unused and tied weights, a random buffer, and layers in eval mode."""

    def __init__(self, observations):
        super().__init__()
        self.register_buffer("offset", torch.randn(4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout())
        self.tied = self.layers[0]
        self.eval()

    def forward(self, observations):
        return self.layers(self.frozen(observations["obs"].add_(self.offset)))


class Cell(nn.LSTMCell):
    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.state_size = 2 * size

    def forward(self, inputs, state):
        hidden, cell = super().forward(inputs, state.chunk(2, 1))
        return hidden, torch.cat([hidden, cell], 1)


class RecordingEncoder(nn.Module):
    def __init__(self, observations):
        super().__init__()
        self.leaves = observations

    def forward(self, observations):
        self.last_observations = observations
        return torch.cat([x.view(len(x), -1).float() for x in observations.values()], 1)


CUSTOM_OPTIONS = {"encoder": "nets:EdgeCaseEncoder", "core": "nets:Cell", "core_size": 8}


def test_custom_encoder_receives_nchw_images_standardized_vectors_and_zero_based_codes():
    leaves = {
        "image": Leaf("image", (20, 30, 3), "uint8"),
        "numbers": Leaf("numbers", (2, 2), "float32"),
        "code": Leaf("categories", (), "int32", low=(-1,), high=(1,)),
    }
    encoder = CustomEncoder(Config(encoder="nets:RecordingEncoder", precision="bf16"), leaves)
    dict(encoder.iterate_normalizers())["numbers"].scale.fill_(0.5)
    image = torch.randint(256, (2, 20, 30, 3), dtype=torch.uint8)
    encoder({"image": image, "numbers": torch.ones(2, 2, 2), "code": torch.tensor([1, -1]).int()})
    assert encoder.module.leaves["image"].shape == (3, 20, 30)
    expected = [image.permute(0, 3, 1, 2) / 255, torch.full((2, 2, 2), 0.5), torch.tensor([2, 0])]
    assert_close(list(encoder.module.last_observations.values()), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_custom_modules_stay_in_fp32_and_update_only_used_trainable_weights(device, precision):
    if precision == "bf16" and not has_native_bf16(device):
        pytest.skip("needs bf16")
    options = CUSTOM_OPTIONS | {
        "device": device,
        "precision": precision,
        "normalize_observations": False,
    }
    with create_test_trainer(NoiseEnv, minibatch=32, **options) as (learner, sampler):
        trunk = learner.algorithm.actor.model.trunks[0]
        module = trunk.encoder.input_layer.module
        before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        for _ in range(4):
            learner.run_iteration(sampler)
            assert learner.metrics["kl"] < 1e-6  # the learner reproduces the actor's policy
        changed = {k for k, v in module.state_dict().items() if not torch.equal(v, before[k])}
        assert {name.rpartition(".")[0] for name in changed} == {"layers.0", "layers.1", "tied"}
        parameters = [*module.parameters(), *trunk.core.parameters()]
        assert {parameter.dtype for parameter in parameters} == {torch.float32}


def test_custom_core_learns_recall_env():
    options = {"envs": 32, "core_size": 16, "minibatch": 128, "lr": 0.01, "core": "nets:Cell"}
    with create_test_trainer(RecallEnv, **options) as (learner, sampler):
        for _ in range(60):
            learner.run_iteration(sampler)
        assert learner.episodes.return_mean > 0.85


@pytest.mark.slow
def test_inference_worker_uses_frozen_weights_and_buffers_of_learner():
    with create_test_trainer(NoiseEnv, mode="async", **CUSTOM_OPTIONS) as (learner, sampler):
        batch = Batch.from_chunks([sampler.acquire_chunk()])
        steps = batch.gather(batch.storage)
        _, values = learner.algorithm.actor.model.unroll(steps, len(batch.row_indices))
        assert_close(values, steps["value"])


@pytest.mark.slow
def test_run_with_custom_modules_resumes_with_more_workers_evaluates_and_loads(device):
    options = {"envs": 4, "rollout": 8, "device": device, "run_dir": "run"}
    asyncrl.fit("CartPole-v1", steps=64, mode="serial", **options, **CUSTOM_OPTIONS)
    assert asyncrl.fit(run_dir="run", steps=128, mode="sync", workers=2).steps == 128
    first, *_, last = [torch.load(p)["learner"] for p in sorted(Path().glob("run/*/step-*.pt"))]
    name = "trunks.0.encoder.input_layer.module.frozen.weight"
    assert torch.equal(first["model"][name], last["model"][name])
    assert len(evaluate("run", 2).returns) == 2
    env = gymnasium.make("CartPole-v1")
    assert asyncrl.load("run").act(env.reset()[0]) in env.action_space


def create_encoder_class(forward, create_inner=lambda: nn.Linear(4, 4)):
    class Encoder(nn.Module):
        def __init__(self, observations):
            super().__init__()
            self.inner = create_inner()

        def forward(self, observations):
            return forward(self.inner, observations["obs"])

    return Encoder


UsesDropout = create_encoder_class(nn.Module.__call__, partial(nn.Dropout, 1e-6))
UsesBatchNorm = create_encoder_class(nn.Module.__call__, partial(nn.BatchNorm1d, 4))
MixesRows = create_encoder_class(lambda _, x: x - x.mean(0))
SqueezesBatch = create_encoder_class(lambda _, x: x.squeeze())
ReturnsFloat64 = create_encoder_class(lambda _, x: x.double())
WrongInputSize = create_encoder_class(nn.Module.__call__, partial(nn.Linear, 5, 4))
UnregisteredTensor = create_encoder_class(torch.add, partial(torch.randn, 4))
ModifiesInPlace = create_encoder_class(lambda inner, x: inner(x).exp().mul_(2))
SparseGradients = create_encoder_class(
    lambda inner, x: inner(x.argmax(1)), partial(nn.Embedding, 4, 4, sparse=True)
)
ReturnsInfinity = create_encoder_class(lambda _, x: x / 0)


@pytest.mark.parametrize(
    ("option", "import_path", "message"),
    [
        ("encoder", "nest:RecordingEncoder", "module 'nest', which cannot be found"),
        ("encoder", "nets:RecordingEncodre", "did you mean 'nets:RecordingEncoder'"),
        ("encoder", "nets.RecordingEncoder", "unknown encoder .* module:Class"),
        ("encoder", "__main__:RecordingEncoder", "cannot import __main__"),
        ("encoder", "nets:create_encoder_class", "subclass of torch.nn.Module"),
        ("encoder", "nets:Cell", r"cannot be constructed as Cell\(observations\)"),
        (
            "encoder",
            "nets:WrongInputSize",
            r"fails on {'obs': float32\[3, 4\]}: RuntimeError at .*nets.py:",
        ),
        (
            "encoder",
            "nets:SqueezesBatch",
            r"must return float32\[1, features\] .* not float32\[4\]",
        ),
        ("encoder", "nets:ReturnsFloat64", "not float64"),
        ("encoder", "nets:ReturnsInfinity", "NaN or infinite"),
        ("encoder", "nets:UsesDropout", "as dropout does"),
        ("encoder", "nets:UsesBatchNorm", "modifies inner.running_mean"),
        ("encoder", "nets:MixesRows", "other rows"),
        ("encoder", "nets:UnregisteredTensor", "outside its state_dict"),
        ("encoder", "nets:ModifiesInPlace", "backward pass"),
        ("encoder", "nets:SparseGradients", "sparse gradients"),
        (
            "core",
            "nets:RecordingEncoder",
            r"cannot be constructed as RecordingEncoder\(inputs, size\)",
        ),
        ("core", "torch.nn:GRUCell", r"must return its output and state \(float32\[3, 256\], "),
    ],
)
def test_validate_model_rejects_invalid_custom_module(option, import_path, message):
    with pytest.raises(OptionError, match=message):
        config = Config(**validate_options({"encoder": "mlp", option: import_path}))
        validate_model(config, resolve_env(partial(NoiseEnv, spaces.Box(-1, 1, (4,))), {}).spec)
