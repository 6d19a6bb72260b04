"""A custom algorithm: PPO with a quadratic penalty instead of clipping.

Run this file, or from its directory:
    python -m asyncrl.train --env CartPole-v1 --algo own_algorithm:Penalty
"""

from torch import Tensor

import asyncrl
from asyncrl.learner.policy_gradient import PolicyGradient


class Penalty(PolicyGradient):
    def gain(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return the per-step objective, which is maximal where `ratio` is `clip` away from 1."""
        penalty = advantages.abs() * (ratio - 1).square() / (2 * self.config.clip)
        return ratio * advantages - penalty


if __name__ == "__main__":
    run = asyncrl.fit("CartPole-v1", algo="own_algorithm:Penalty", target_return=300, steps=10**6)
    print(f"Stopped by the {run.stopped_by} after {run.steps:,} steps")
