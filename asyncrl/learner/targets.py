"""Value targets and advantages, as pure functions of tensors."""

import torch
from torch import Tensor

from asyncrl.spec import TRUNCATED


def bootstrap_truncations(
    rewards: Tensor, done_flags: Tensor, final_values: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Fold episode boundaries into the rewards and discounts.

    Args:
        rewards: [T, B] rewards.
        done_flags: [T, B] flags. Any flag sets the discount to 0.
        final_values: [T, B] values of the final observations. They are discounted and added to the
            reward where `TRUNCATED` is the only flag, because a time limit is not a terminal state.
        gamma: Discount factor.

    Returns:
        Rewards and discounts, each [T, B].
    """
    rewards = torch.where(done_flags == TRUNCATED, rewards + gamma * final_values, rewards)
    return rewards, gamma * (done_flags == 0)


def compute_gae(
    rewards: Tensor, discounts: Tensor, values: Tensor, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Compute generalized advantage estimates (Schulman et al., 2016).

    Args:
        rewards: [T, B] rewards, including the bootstrap value at truncations.
        discounts: [T, B] gamma, or 0 where the episode ended.
        values: [T + 1, B] value estimates; row T is the bootstrap value.
        gae_lambda: Trace decay in [0, 1].

    Returns:
        Advantages and value targets, each [T, B].
    """
    td_errors = rewards + discounts * values[1:] - values[:-1]
    advantages = _reverse_discounted_cumsum(td_errors, gae_lambda * discounts)
    return advantages, values[:-1] + advantages


def compute_vtrace(
    rewards: Tensor, discounts: Tensor, values: Tensor, ratios: Tensor, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Compute V-trace (Espeholt et al., 2018). With ratios of 1 it equals `compute_gae`.

    Args:
        rewards: [T, B] rewards, including the bootstrap value at truncations.
        discounts: [T, B] gamma, or 0 where the episode ended.
        values: [T + 1, B] value estimates; row T is the bootstrap value.
        ratios: [T, B] importance ratios of the target policy to the behavior policy.
        gae_lambda: Trace decay in [0, 1].

    Returns:
        Advantages and value targets, each [T, B]. An advantage excludes the ratio of its own step,
        which the policy loss applies.
    """
    rhos = ratios.clamp(max=1)
    td_errors = rewards + discounts * values[1:] - values[:-1]
    corrections = _reverse_discounted_cumsum(rhos * td_errors, gae_lambda * discounts * rhos)
    next_corrections = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return td_errors + gae_lambda * discounts * next_corrections, values[:-1] + corrections


def project_onto_support(probabilities: Tensor, values: Tensor, support: Tensor) -> Tensor:
    """Apply C51's projection (Bellemare et al., 2017), a linear interpolation between atoms.

    Args:
        probabilities: [N, atoms] probabilities of `values`.
        values: [N, atoms] values, which are clipped to the range of `support`.
        support: [atoms] evenly spaced values.

    Returns:
        [N, atoms] probabilities of `support`.
    """
    last_index = len(support) - 1
    positions = ((values - support[0]) / (support[1] - support[0])).clamp_(0, last_index)
    lower = positions.floor().clamp_(max=last_index - 1)
    upper_mass, lower = probabilities * (positions - lower), lower.long()
    projected = torch.zeros_like(probabilities).scatter_add_(1, lower, probabilities - upper_mass)
    return projected.scatter_add_(1, lower + 1, upper_mass)


def _reverse_discounted_cumsum(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + discounts[t] * x[t + 1] by a parallel scan, in log2(T) passes."""
    sums, discounts = terms.clone(), discounts.clone()
    offset = 1
    while offset < len(sums):
        leading_discounts = discounts[:-offset]
        sums[:-offset].add_(leading_discounts * sums[offset:])
        leading_discounts.copy_(leading_discounts * discounts[offset:])
        offset *= 2
    return sums
