import pytest
import torch
from torch.testing import assert_close

from asyncrl.config import ModelConfig
from asyncrl.learner.batch_statistics import calibrate_reward_scaler, compute_global_moments
from asyncrl.models.normalizer import RewardScaler, RunningMeanStd, create_observation_normalizer
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.spec import Leaf


def test_running_mean_std_matches_statistics_of_concatenated_batches():
    samples = torch.randn(500, 3) * torch.tensor([0.01, 1, 100]) + torch.tensor([0, 1000, -5])
    normalizer = RunningMeanStd(3)
    for batch in samples.split([1, 199, 300]):
        normalizer.update(compute_global_moments(SingleProcessGroup(), batch))
    expected = (samples - samples.mean(0)) / samples.std(0, correction=0)
    assert_close(normalizer(samples), expected, atol=1e-3, rtol=1e-3)
    assert_close(normalizer.denormalize(normalizer(samples)), samples, atol=1e-3, rtol=1e-5)


def fit_normalizer(samples, scale_invariant=True):
    leaf = Leaf("numbers", samples.shape[1:], str(samples.dtype).removeprefix("torch."))
    config = ModelConfig(scale_invariant=scale_invariant)
    normalizer = create_observation_normalizer(config, leaf, leaf.size)
    for batch in samples.chunk(3):
        normalizer.update(compute_global_moments(SingleProcessGroup(), batch))
    return normalizer


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [
        (0, 1e-7, torch.float32),
        (0, 1e-30, torch.float32),
        (0, 1e30, torch.float32),
        (1.7e9, 1, torch.float64),
        (1e-3, 1e-14, torch.float64),
    ],
)
def test_observation_normalizer_is_invariant_to_units(offset, scale, dtype):
    bits = torch.tensor([[0.0], [1.0]]).repeat(150, 1)
    samples = (offset + scale * bits.double()).to(dtype)
    assert_close(fit_normalizer(samples)(samples), 2 * bits - 1, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constant_column_is_zero_and_its_first_change_is_bounded(dtype):
    samples = torch.tensor([0, 0.1, 1e-9, -3.3e12], dtype=dtype).repeat(301, 1)
    normalizer = fit_normalizer(samples)
    assert not normalizer(samples).any()
    assert normalizer(samples[0] + 1e30).tolist() == [normalizer.clip] * 4


def test_rounding_errors_are_not_amplified():
    angles = torch.randn(300, dtype=torch.float64)
    unit = angles.sin().square() + angles.cos().square()
    samples = torch.stack([angles, unit, unit - 1], 1)
    assert samples[:, 2].any()
    assert fit_normalizer(samples)(samples)[:, 1:].abs().max() < 0.2


def test_normalizer_without_scale_invariance_has_absolute_min_std():
    assert fit_normalizer(torch.zeros(3, 1), scale_invariant=False).scale == 1e4


@pytest.mark.parametrize(
    ("rewards", "expected"), [([0, 0.02], 1), ([-500], 1), ([0, 0, -1e-6], 1e6), ([1e8], 1e-8)]
)
def test_first_nonzero_rewards_fix_reward_scale(rewards, expected):
    scaler = RewardScaler()
    for batch in [0.0], rewards, [1e-4]:
        calibrate_reward_scaler(SingleProcessGroup(), scaler, torch.tensor(batch))
    assert scaler.scale.item() == pytest.approx(expected, rel=1e-5)
