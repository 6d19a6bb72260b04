"""APPO: PPO (Schulman et al., 2017) on steps from a policy that may lag behind the learner.

This is the clipped objective. `PolicyGradient._train_minibatch` adds the value and entropy terms.
"""

import torch
from torch import Tensor

from asyncrl.config import OnPolicyConfig, OptimizerConfig
from asyncrl.learner.policy_gradient import PolicyGradient


class Appo(PolicyGradient):
    """PPO's clipped surrogate objective. Its default options are in `runner/presets.py`."""

    option_groups = (OnPolicyConfig, OptimizerConfig)
    mutable_hyperparameters = (*PolicyGradient.mutable_hyperparameters, "clip")

    def gain(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return L^CLIP, with `config.clip` as epsilon."""
        clipped_ratio = ratio.clamp(1 - self.config.clip, 1 + self.config.clip)
        return torch.minimum(ratio * advantages, clipped_ratio * advantages)
