"""Which pixels of an image can affect the network's output."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from toy_envs import NoiseEnv

import asyncrl
from asyncrl.config import ModelConfig
from asyncrl.envs.factory import resolve_env
from asyncrl.models.encoders import Encoder, ImageEncoder
from asyncrl.models.validation import describe_cropping
from asyncrl.runner.presets import get_preset
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.spec import EnvSpec, Leaf

SIDES = st.integers(20, 140) | st.integers(141, 700)


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def make_spec(shape, dtype="uint8", **options):
    return EnvSpec({"obs": Leaf("image", shape, dtype)}, {}, **options)


def compute_pixel_mask(config, leaf):
    """Return the [H, W] mask of the pixels with a nonzero gradient on any of 8 random images."""
    torch.manual_seed(0)
    images = torch.randn(8, *leaf.shape, requires_grad=True)
    ImageEncoder(config, leaf)(images).square().sum().backward()
    return images.grad.any(3).any(0)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(SIDES, SIDES, st.booleans())
@example(72, 96, False)
@example(64, 64, False)
@example(84, 84, True)
@example(25, 25, False)
@example(210, 160, True)
@example(20, 3000, False)
def test_every_pixel_affects_default_encoder(height, width, normalize_pixels):
    spec = make_spec((height, width, 1), "float32")
    encoder = get_preset("unknown", spec, "cpu", "gymnasium")["encoder"]
    config = ModelConfig(encoder=encoder, hidden=(4,), normalize_pixels=normalize_pixels)
    assert compute_pixel_mask(config, spec.observations["obs"]).all()
    assert describe_cropping(config, spec) == []


@pytest.mark.parametrize("normalize_pixels", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("size", [(72, 96), (25, 27), (45, 50), (210, 160), (480, 640)], ids=str)
def test_corner_bytes_affect_cnn(device, size, precision, normalize_pixels):
    config = ModelConfig(
        encoder="cnn", hidden=(32,), precision=precision, normalize_pixels=normalize_pixels
    )
    encoder = ImageEncoder(config, Leaf("image", (*size, 3), "uint8")).to(device)
    images = torch.full((5, *size, 3), 128, dtype=torch.uint8, device=device)
    images[[1, 2, 3, 4], [0, 0, -1, -1], [0, -1, 0, -1]] = 255
    outputs = encoder(images)
    assert (outputs[1:] != outputs[0]).any(1).all()


@pytest.mark.parametrize("algo", ["appo", "impala", "a2c", "apex", "sac", "td3", "muzero"])
@pytest.mark.parametrize(
    "observations",
    [make_image_space(3, 50, 64), spaces.Dict(a=make_image_space(64, 64), b=spaces.Discrete(2))],
    ids=["chw", "dict"],
)
def test_every_algorithm_defaults_to_cnn(algo, observations):
    actions = spaces.Box(-1, 1, (1,)) if algo in ("sac", "td3") else spaces.Discrete(2)
    env = resolve_env(partial(NoiseEnv, observations, actions), {})
    options = {"env": "unknown", "algo": algo, "device": "cpu"}
    assert resolve_config(options, env, 1).config.encoder == "cnn"


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize(("env", "atari"), [("dmlab_like", False), ("ALE/Pong-v5", True)])
def test_presets_select_cnn(env, atari, device_name):
    spec = make_spec((72, 96, 3), atari=atari)
    assert get_preset(env, spec, device_name, "native")["encoder"] == "cnn"


def test_cnn_equals_impala_on_atari_screens():
    leaves, weights = {"obs": Leaf("image", (84, 84, 4), "uint8")}, []
    for name in "cnn", "impala":
        torch.manual_seed(0)
        weights.append(Encoder(ModelConfig(encoder=name, hidden=(4,)), leaves).state_dict())
    assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("impala", (64, 64), (60, 60)),
        ("impala", (25, 25), (22, 22)),
        ("impala", (72, 96), (68, 92)),
        ("nature", (72, 84), (68, 84)),
        ("nature", (84, 84), (84, 84)),
        ("resnet", (25, 30), (25, 30)),
    ],
    ids=str,
)
def test_named_encoder_reports_exactly_what_it_crops(name, size, expected):
    config, spec = ModelConfig(encoder=name, hidden=(4,)), make_spec((*size, 1), "float32")
    mask = compute_pixel_mask(config, spec.observations["obs"])
    assert mask[: expected[0], : expected[1]].sum() == mask.sum() == expected[0] * expected[1]
    description = "top left {}x{} of the {}x{} pixels of obs".format(*expected, *size)
    matches = [description in message for message in describe_cropping(config, spec)]
    assert matches == ([] if expected == size else [True])


class BottomRowsEnv(gymnasium.Env):
    """Pays 1 for the action that equals the bit in the image's last two rows."""

    observation_space, action_space = make_image_space(24, 24, 1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.image = self.np_random.integers(2), np.zeros((24, 24, 1), np.uint8)
        self.image[-2:] = 255 * self.bit
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.bit), True, False, {}


@pytest.mark.slow
def test_default_network_learns_from_bottom_rows(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # parallel tests share the cores
    assert asyncrl.fit(BottomRowsEnv, steps=15_000, mode="serial", device="cpu").return_mean > 0.9


def test_run_with_named_encoder_logs_crop(capsys):
    options = {"envs": 2, "rollout": 2, "steps": 4, "hidden": (4,), "core": "none"}
    asyncrl.fit(BottomRowsEnv, encoder="impala", mode="serial", device="cpu", **options)
    assert capsys.readouterr().out.count("top left 22x22 of the 24x24 pixels") == 1
