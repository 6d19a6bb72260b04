"""Statistics of the global batch, which consists of all ranks' batches."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from asyncrl.learner.batchers import Batch
from asyncrl.models.normalizer import Moments, RewardScaler, RunningMeanStd
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import SKIPPED

_MAX_EXACT_COLUMNS = 4096  # a wider field, such as an image, is subsampled
_SUBSAMPLE_STRIDE = 61  # a prime, so that the sample covers all envs and timesteps


def compute_global_moments(
    peers: ProcessGroup, samples: Tensor, valid_mask: Tensor | None = None
) -> Moments:
    """Return the count, mean and variance of each column over all ranks.

    Args:
        samples: This rank's [N, columns] samples.
        valid_mask: [N] booleans that select the rows. By default, all rows count.
    """
    samples = samples.to(torch.float64, copy=True)
    if valid_mask is not None:
        samples *= valid_mask[:, None]
    sums = samples.sum(0)
    counts = torch.zeros_like(sums) + (len(samples) if valid_mask is None else valid_mask.sum())
    counts, sums = peers.sum(torch.stack([counts, sums]))
    divisors = counts.clamp(min=1)
    # The corrected two-pass algorithm. E[x^2] - E[x]^2 would lose a small variance to a large mean.
    center = sums / divisors
    deviations = samples.sub_(center)
    if valid_mask is not None:
        deviations *= valid_mask[:, None]
    deviation_sums = torch.stack([deviations.sum(0), deviations.square_().sum(0)])
    error, mean_square = peers.sum(deviation_sums) / divisors
    return Moments(counts, center + error, (mean_square - error.square()).clamp_(min=0))


def calibrate_reward_scaler(peers: ProcessGroup, scaler: RewardScaler, rewards: Tensor) -> None:
    """Calibrate `scaler` if this is the first global batch that has nonzero `rewards`."""
    if scaler.is_calibrated:
        return
    totals = torch.stack([rewards.count_nonzero().double(), rewards.double().square().sum()])
    nonzero_count, square_sum = peers.sum(totals).tolist()
    if nonzero_count:
        scaler.calibrate(math.sqrt(square_sum / nonzero_count))


def update_normalizers(
    peers: ProcessGroup, normalizers: Iterable[tuple[str, RunningMeanStd]], batch: Batch
) -> None:
    """Update each (field name, normalizer) pair from the unskipped steps of the global batch."""
    if not (normalizers := list(normalizers)):
        return
    rows = batch.row_indices[:-1][batch.outcomes["done_flags"] & SKIPPED == 0]
    for name, normalizer in normalizers:
        column_count = len(normalizer.mean)
        selected_rows = rows[::_SUBSAMPLE_STRIDE] if column_count > _MAX_EXACT_COLUMNS else rows
        samples = Batch(batch.storage, selected_rows)[name].view(-1, column_count)
        normalizer.update(compute_global_moments(peers, samples))
