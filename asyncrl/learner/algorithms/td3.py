"""TD3 (Fujimoto et al., 2018): a deterministic policy that maximizes the first of two critics."""

import torch
from torch import Tensor

from asyncrl.config import Config, ExplorationConfig, OptimizerConfig, Options, ReplayConfig
from asyncrl.learner.algorithms.twin_critics import TwinCriticAlgorithm
from asyncrl.learner.optimizer import TargetNetwork
from asyncrl.learner.replay.buffer import Transitions
from asyncrl.models.continuous import GaussianNoiseActor
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import EnvSpec

_NOISE_STD, _NOISE_CLIP = 0.2, 0.5  # of target policy smoothing


class Td3(TwinCriticAlgorithm):
    actor: GaussianNoiseActor
    option_groups = (ExplorationConfig, ReplayConfig, OptimizerConfig)
    policy_update_interval = 2  # critic updates per policy update

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self._target_policy = TargetNetwork(self.actor.model, self.optimizer.weights)
        self.parts["target_policy"] = self._target_policy

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        return TwinCriticAlgorithm.get_default_options(spec, device) | {"exploration_steps": 10_000}

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> GaussianNoiseActor:
        return GaussianNoiseActor(config, spec)

    def learn(self, batch: Transitions) -> dict[str, Tensor]:
        with torch.no_grad():
            next_actions = self._target_policy.model(batch.next_observations)
            noise = (_NOISE_STD * torch.randn_like(next_actions)).clamp_(-_NOISE_CLIP, _NOISE_CLIP)
            next_actions = (next_actions + noise).clamp_(-1, 1)
            next_q = self.target_critics.model.compute_min_q(batch.next_observations, next_actions)
        metrics = self.fit_critics(batch, next_q)
        if self.version % self.policy_update_interval:
            return metrics

        losses = -self.critics.first(batch.steps, self.actor.model(batch.steps))
        self.optimizer.step(losses.dot(batch.weights))
        for target in self.target_critics, self._target_policy:
            target.soft_update(tau=1 / self.config.target_period)
        return metrics | {"policy_loss": losses}
