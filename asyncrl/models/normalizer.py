"""Standardization of observations and returns by running statistics, and scaling of rewards."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from asyncrl.config import ModelConfig
from asyncrl.models.layers import FastModule
from asyncrl.spec import Leaf

_ROUNDING_ULPS = 8  # a column that varies by fewer units in the last place has only rounding errors
_MIN_STD_RATIO = 1e-14  # to the largest column: below it are float64 residues, as in sin(pi)
_MIN_VARIANCE = 1e-70  # its scale is finite in float32
_MIN_UNSCALED_REWARD, _MAX_UNSCALED_REWARD = 0.01, 1000.0
_MAX_REWARD_SCALE = 1e20  # later rewards of ordinary size remain finite in float32


class Moments(NamedTuple):
    """The sample count, mean and variance of each column of a batch."""

    sample_count: Tensor
    mean: Tensor
    variance: Tensor


class RunningMeanStd(FastModule):
    """Standardizes [..., size] values by the statistics of all batches passed to `update`.

    `mean` and `std` apply until the first update. `clip` is in standard deviations.
    """

    def __init__(
        self, size: int, mean: float = 0.0, std: float = 1, min_std: float = 1e-4, clip: float = 10
    ) -> None:
        super().__init__()
        self._min_variance, self.clip = min_std**2, clip
        self.count = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.scale = nn.Buffer(torch.full((size,), 1 / std))
        self.shift = nn.Buffer(torch.full((size,), -mean / std))

    def forward(self, values: Tensor) -> Tensor:
        """Standardize `values`, and clip the result."""
        if values.dtype is torch.float64:  # float32 may not resolve them until they are centered
            return (values - self.mean).float().mul_(self.scale).clamp_(-self.clip, self.clip)
        return self.standardize(values).clamp_(-self.clip, self.clip)

    def standardize(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.shift, values, self.scale)

    def denormalize(self, standardized: Tensor) -> Tensor:
        """Invert `standardize`."""
        return (standardized - self.shift).div_(self.scale)

    def update(self, batch: Moments) -> None:
        self.count.add_(batch.sample_count)
        weight = batch.sample_count / self.count.clamp(min=1)
        delta = batch.mean - self.mean
        self.mean.add_(weight * delta)
        self.variance.lerp_(batch.variance + (1 - weight) * delta**2, weight)
        self.scale.copy_(self._compute_scale())
        self.shift.copy_(-self.mean * self.scale)

    def _compute_scale(self) -> Tensor:
        return (self.variance + self._min_variance).rsqrt()


class ScaleInvariantMeanStd(RunningMeanStd):
    """Replaces the absolute `min_std` by the rounding errors of values of `dtype`.

    A column that has been constant is only centered.
    """

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__(size)
        self._resolution = _ROUNDING_ULPS * torch.finfo(dtype).eps

    def _compute_scale(self) -> Tensor:
        rounding = (self.mean * self._resolution) ** 2 + self.variance.max() * _MIN_STD_RATIO**2
        return torch.where(self.variance > _MIN_VARIANCE, (self.variance + rounding).rsqrt(), 1)


class RewardScaler(FastModule):
    """Multiplies rewards by a constant, so that they are not far from 1 in magnitude.

    Standardizing returns is not enough: the initial value estimates are of order 1, and would
    dominate the returns' variance through bootstrapping. The first nonzero rewards fix `scale`, so
    values that were recorded earlier need no conversion.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.ones(1))
        self.is_calibrated = nn.Buffer(torch.zeros(1))

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards * self.scale

    def calibrate(self, magnitude: float) -> None:
        """Fix `scale` for nonzero rewards whose root mean square is `magnitude`."""
        if not _MIN_UNSCALED_REWARD <= magnitude <= _MAX_UNSCALED_REWARD:
            self.scale.fill_(min(1 / magnitude, _MAX_REWARD_SCALE))
        self.is_calibrated.fill_(1)


def create_observation_normalizer(config: ModelConfig, leaf: Leaf, size: int) -> RunningMeanStd:
    """Return a normalizer for `size` columns of the continuous `leaf`."""
    if not config.scale_invariant:
        return RunningMeanStd(size)
    return ScaleInvariantMeanStd(size, torch.float64 if leaf.dtype == "float64" else torch.float32)
