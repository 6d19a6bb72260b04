"""Ape-X (Horgan et al., 2018): Q-learning from a replay buffer, with a different epsilon per env.

Double Q-learning, the dueling head, C51, n-step returns and prioritized replay each have an option.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncrl.config import Config, OptimizerConfig, Options, QLearningConfig, ReplayConfig
from asyncrl.errors import OptionError
from asyncrl.learner.off_policy import OffPolicy, require_discrete_action
from asyncrl.learner.optimizer import Optimizer, TargetNetwork
from asyncrl.learner.replay.buffer import Transitions
from asyncrl.learner.replay.reward_scale import RewardScale
from asyncrl.learner.targets import project_onto_support
from asyncrl.models.q_network import QActor
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import Arrays, EnvSpec

_DEFAULTS: Options = {
    "priority": 0.6, "max_grad_norm": 10.0, "target_period": 100, "normalize_rewards": True,
}  # fmt: skip
_VECTOR_DEFAULTS: Options = {
    "hidden": (128, 128), "envs": 16, "rollout": 32, "minibatch": 512, "replay_size": 200_000,
    "replay_ratio": 32, "lr": 1e-3, "exploration": 0.1, "exploration_steps": 30_000,
    "exploration_spread": 3, "exploration_persistence": 0.9,
}  # fmt: skip
_IMAGE_DEFAULTS: Options = {
    "envs": 32, "rollout": 8, "minibatch": 128, "replay_size": 200_000, "replay_ratio": 4,
    "replay_warmup": 10_000, "lr": 3e-4, "exploration": 0.4, "exploration_steps": 50_000,
}  # fmt: skip


class Apex(OffPolicy):
    actor: QActor
    option_groups = (QLearningConfig, ReplayConfig, OptimizerConfig)

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        (self._action_name,) = spec.actions
        self._optimizer = Optimizer(self.actor.model, peers, config.lr, config.max_grad_norm)
        self._target = TargetNetwork(self.actor.model, self._optimizer.weights)
        self._synced_period = 0  # the index of the period in which the target was last updated
        self.parts = {"q": self._optimizer, "target": self._target}

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        defaults = OffPolicy.get_default_options(spec, device) | _DEFAULTS
        defaults |= _IMAGE_DEFAULTS if spec.has_images else _VECTOR_DEFAULTS
        return defaults | ({"replay_size": 1_000_000} if spec.atari else {})

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        unused = {"value_range": config.atoms == 1, "exploration_spread": config.envs == 1}
        return super().get_unused_options(config) | {name for name in unused if unused[name]}

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        require_discrete_action(config, spec)
        if config.exploration > 1:
            raise OptionError(f"--exploration must be at most 1 for apex, not {config.exploration}")
        if config.atoms > 1 and not (config.value_range or config.normalize_rewards):
            raise OptionError("--atoms with --no-normalize-rewards needs a positive --value-range")
        return OffPolicy.resolve_config(config, spec, user_options)

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> QActor:
        return QActor(config, spec)

    def make_reward_scale(self, config: Config, env_count: int) -> RewardScale:
        """C51's atoms span the larger of `value_range` and a bound on the returns so far."""
        if config.atoms == 1:
            return super().make_reward_scale(config, env_count)
        min_scale = 1 if config.value_range else 0
        return RewardScale(config, env_count, self.actor.model.max_value, min_scale)

    @torch.no_grad()
    def compute_targets(self, batch: Transitions) -> tuple[Arrays, Tensor, Tensor]:
        """Return the steps, their [N, atoms] targets and their [N] loss weights."""
        if (period := self.version // self.config.target_period) != self._synced_period:
            self._target.soft_update(tau=1.0)
            self._synced_period = period
        network, next_observations = self.actor.model, batch.next_observations
        target_q = self._target.model(next_observations)
        selection_q = network(next_observations) if self.config.double else target_q
        next_q = _gather_actions(
            target_q, network.select_greedy_actions(selection_q, next_observations)
        )
        returns, discounts = batch.returns[:, None], batch.discounts[:, None]
        if self.config.atoms == 1:
            return batch.steps, returns + discounts * next_q, batch.weights
        shifted_support = returns + discounts * network.support
        targets = project_onto_support(next_q.softmax(1), shifted_support, network.support)
        return batch.steps, targets, batch.weights

    def learn(self, batch: tuple[Arrays, Tensor, Tensor]) -> dict[str, Tensor]:
        steps, targets, weights = batch
        q_values = _gather_actions(self.actor.model(steps), steps[self._action_name])
        if self.config.atoms > 1:
            errors = losses = F.cross_entropy(q_values, targets, reduction="none")
        else:  # the Huber loss would attenuate the large error of a rare reward
            losses = F.mse_loss(q_values, targets, reduction="none").view(-1)
            errors = losses.detach().sqrt()
        self._optimizer.step(losses.dot(weights))
        values = self.actor.model.compute_q_values(q_values.detach())
        return {"error": errors, "value_loss": losses, "value": values}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"target_period": self._synced_period}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._synced_period = state["target_period"]


def _gather_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Select the [N] `actions` from [N, atoms, actions] `outputs`, and return [N, atoms]."""
    return outputs.gather(2, actions.view(-1, 1, 1).expand(-1, outputs.shape[1], 1)).squeeze(2)
