"""Soft actor-critic (Haarnoja et al., 2018), with automatic temperature tuning.

An n-step target contains the entropy bonus of every step after the first. For the intermediate
steps it uses the replay buffer's estimates, which are refreshed whenever a step is replayed.
"""

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import Config, OptimizerConfig, ReplayConfig
from asyncrl.learner.algorithms.twin_critics import TwinCriticAlgorithm
from asyncrl.learner.batchers import Batch
from asyncrl.learner.replay.buffer import Transitions
from asyncrl.learner.replay.entropy_buffer import EntropyBuffer
from asyncrl.models.continuous import SquashedGaussianActor
from asyncrl.spec import Arrays, EnvSpec
from asyncrl.utils.arrays import to_numpy


class Sac(TwinCriticAlgorithm):
    actor: SquashedGaussianActor
    _replayed_rows: list[np.ndarray]
    _entropies: list[Tensor]
    option_groups = (ReplayConfig, OptimizerConfig)

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> SquashedGaussianActor:
        return SquashedGaussianActor(config, spec)

    def make_replay(self, config: Config, spec: EnvSpec, env_count: int) -> EntropyBuffer:
        self._replay = EntropyBuffer(config, spec, env_count, config.device)
        return self._replay

    def update(self, batch: Batch, steps: int) -> dict[str, float]:
        self._replayed_rows, self._entropies = [], []
        metrics = super().update(batch, steps)
        if self._entropies:  # only once per update, because it waits for the GPU
            entropies = to_numpy(torch.cat(self._entropies))
            self._replay.update_entropies(np.concatenate(self._replayed_rows), entropies)
        return metrics

    def record_metrics(self, rows: np.ndarray, metrics: list[Arrays]) -> None:
        super().record_metrics(rows, metrics)
        self._replayed_rows.append(rows)
        self._entropies += [minibatch["entropy"] for minibatch in metrics]

    def learn(self, batch: Transitions) -> dict[str, Tensor]:
        policy = self.actor.model
        temperature = policy.log_temperature.detach().exp()
        with torch.no_grad():
            next_actions, next_log_probs = policy.sample(batch.next_observations)
            next_q = self.target_critics.model.compute_min_q(batch.next_observations, next_actions)
        soft_returns = torch.addcmul(batch.returns, temperature, batch.steps["entropy_return"])
        next_values = next_q - temperature * next_log_probs
        metrics = self.fit_critics(batch._replace(returns=soft_returns), next_values)

        actions, log_probs = policy.sample(batch.steps)
        losses = temperature * log_probs - self.critics.compute_min_q(batch.steps, actions)
        excess_entropy = policy.action_size - log_probs.detach()  # the target is -action_size
        self.optimizer.step((losses + policy.log_temperature * excess_entropy).dot(batch.weights))
        self.target_critics.soft_update(tau=1 / self.config.target_period)
        return metrics | {"policy_loss": losses, "entropy": -log_probs}
