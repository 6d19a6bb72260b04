"""The base of SAC and TD3: clipped double Q-learning for bounded continuous actions."""

from collections.abc import Iterator

import torch
from torch import Tensor

from asyncrl.config import Config, Options
from asyncrl.errors import OptionError
from asyncrl.learner.off_policy import OffPolicy
from asyncrl.learner.optimizer import Optimizer, TargetNetwork
from asyncrl.learner.replay.buffer import Transitions
from asyncrl.models.continuous import TwinCritics, concatenate_actions
from asyncrl.models.normalizer import RunningMeanStd
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import EnvSpec

_DEFAULTS: Options = {
    "hidden": (256, 256), "envs": 16, "rollout": 16, "minibatch": 256, "replay_ratio": 64,
    "n_step": 3, "lr": 1e-3, "max_grad_norm": 100.0, "normalize_rewards": True,
}  # fmt: skip
_IMAGE_DEFAULTS: Options = {"replay_size": 100_000, "replay_ratio": 16, "lr": 3e-4}


class TwinCriticAlgorithm(OffPolicy):
    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self.critics = TwinCritics(config, spec)
        self.optimizer = Optimizer(self.actor.model, peers, config.lr, config.max_grad_norm)
        self._critic_optimizer = Optimizer(self.critics, peers, config.lr, config.max_grad_norm)
        self.target_critics = TargetNetwork(self.critics, self._critic_optimizer.weights)
        self.parts = {"policy": self.optimizer, "critics": self._critic_optimizer}
        self.parts["target_critics"] = self.target_critics

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        defaults = OffPolicy.get_default_options(spec, device) | _DEFAULTS
        return defaults | (_IMAGE_DEFAULTS if spec.has_images else {})

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        leaves = spec.actions.values()
        if not all(leaf.kind == "numbers" and leaf.is_bounded.all() for leaf in leaves):
            is_discrete = [(leaf.kind, leaf.size) for leaf in leaves] == [("categories", 1)]
            algos = "apex or appo" if is_discrete else "appo"
            raise OptionError(f"--algo {config.algo} needs bounded continuous actions; use {algos}")
        return OffPolicy.resolve_config(config, spec, user_options)

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        yield from super().iterate_normalizers()
        for critic in self.critics.first, self.critics.second:
            yield from critic.encoder.input_layer.iterate_normalizers()

    def fit_critics(self, batch: Transitions, next_values: Tensor) -> dict[str, Tensor]:
        """Take one gradient step on both critics, bootstrapping from the [N] `next_values`."""
        q_values = self.critics(batch.steps, concatenate_actions(self.spec, batch.steps))
        td_errors = q_values - torch.addcmul(batch.returns, batch.discounts, next_values)
        losses = td_errors.square().sum(0) / 2
        self._critic_optimizer.step(losses.dot(batch.weights))
        errors, values = td_errors[0].detach().abs(), q_values[0].detach()
        return {"error": errors, "value_loss": losses, "value": values}
