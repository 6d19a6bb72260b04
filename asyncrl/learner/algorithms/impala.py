"""IMPALA (Espeholt et al., 2018): one epoch of the policy gradient, corrected by V-trace."""

from torch import Tensor

from asyncrl.config import Config, OnPolicyConfig, OptimizerConfig, Options
from asyncrl.learner.policy_gradient import PolicyGradient
from asyncrl.spec import EnvSpec


class Impala(PolicyGradient):
    option_groups = (OnPolicyConfig, OptimizerConfig)

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        vector_defaults = {} if spec.has_images else {"rollout": 16, "minibatch": 256, "lr": 1e-3}
        return {"advantage": "vtrace", "epochs": 1, "lr_schedule": "constant", **vector_defaults}

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        return super().get_unused_options(config) | {"clip"}

    def gain(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return an objective whose gradient is min(ratio, 1) * advantages * grad(log_prob)."""
        return ratio / ratio.detach().clamp(min=1) * advantages
