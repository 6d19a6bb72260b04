"""MuZero (Schrittwieser et al., 2020).

A learned model is unrolled along replayed actions to predict rewards, values and search policies.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import Config, MuZeroConfig, OptimizerConfig, Options, ReplayConfig
from asyncrl.errors import OptionError
from asyncrl.learner.batchers import Batch
from asyncrl.learner.off_policy import OffPolicy, require_discrete_action
from asyncrl.learner.optimizer import Optimizer, TargetNetwork
from asyncrl.learner.replay.reanalysis import Reanalyzer
from asyncrl.learner.replay.reward_scale import RewardScale
from asyncrl.learner.replay.sequence_buffer import SequenceBuffer, Sequences
from asyncrl.models.muzero import MAX_VALUE, MuZeroActor
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.protocols import Actor, ProcessGroup
from asyncrl.spec import Arrays, EnvSpec

_DEFAULTS: Options = {
    "priority": 0.5, "max_grad_norm": 5.0, "value_weight": 1.0, "reanalysis": 0.25, "n_step": 5,
    "target_period": 20, "entropy": 0.05, "gamma": 0.997, "normalize_rewards": True,
}  # fmt: skip
_VECTOR_DEFAULTS: Options = {
    "hidden": (128, 64), "envs": 64, "rollout": 16, "minibatch": 256, "replay_size": 50_000,
    "replay_ratio": 4, "lr": 1.5e-3, "n_step": 15,
}  # fmt: skip
_IMAGE_DEFAULTS: Options = {
    "hidden": (256, 128), "envs": 32, "rollout": 16, "minibatch": 128, "replay_size": 100_000,
    "replay_ratio": 2, "lr": 1e-3,
}  # fmt: skip


class UnrollTargets(NamedTuple):
    """The targets of N sequences of L steps."""

    first_observations: Arrays  # [N, ...]
    weights: Tensor  # [N] loss weights
    actions: Tensor  # [N, L]
    rewards_and_values: Tensor  # [N, L, 2] squashed: the reward for reaching a step, and its value
    valid_mask: Tensor  # [N, L, 2] for `rewards_and_values`
    policies: Tensor  # [N, L, actions], zero where there is no target


class Muzero(OffPolicy):
    actor: MuZeroActor
    option_groups = (MuZeroConfig, ReplayConfig, OptimizerConfig)
    single_agent_only = True  # its dynamics are deterministic, and do not model other agents

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self._optimizer = Optimizer(self.actor.model, peers, config.lr, config.max_grad_norm)
        self._target = TargetNetwork(self.actor.model, self._optimizer.weights)
        self.parts = {"world": self._optimizer, "target": self._target}
        self._reanalyzed_count = math.ceil(config.reanalysis * self._local_minibatch_size)
        self._reanalyzer = Reanalyzer(self._replay, self.actor, self._reanalyzed_count, self._rng)

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        defaults = OffPolicy.get_default_options(spec, device) | _DEFAULTS
        return defaults | (_IMAGE_DEFAULTS if spec.has_images else _VECTOR_DEFAULTS)

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        require_discrete_action(config, spec)
        if config.simulations < 2:
            raise OptionError("--simulations must be at least 2, to compare two actions")
        if config.reanalysis_workers and not config.reanalysis:
            raise OptionError("--reanalysis-workers needs a positive --reanalysis")
        return OffPolicy.resolve_config(config, spec, user_options)

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> MuZeroActor:
        return MuZeroActor(config, spec)

    def make_replay(self, config: Config, spec: EnvSpec, env_count: int) -> SequenceBuffer:
        targets, length = self.actor.policy_target_fields, config.unroll + 1
        self._replay = SequenceBuffer(config, spec, env_count, targets, length, config.device)
        return self._replay

    def make_reward_scale(self, config: Config, env_count: int) -> RewardScale:
        max_value = MAX_VALUE if config.value_support == "unbiased" else math.inf
        return RewardScale(config, env_count, max_value)

    def start_workers(self, supervisor: Supervisor, make_actor: Callable[[], Actor]) -> None:
        count = len(range(self.peers.rank, self.config.reanalysis_workers, self.peers.world_size))
        self._reanalyzer.start_workers(supervisor, make_actor, count, self._prefetch_count)

    def update(self, batch: Batch, steps: int) -> dict[str, float]:
        self._reanalyzer.poll_workers()
        metrics = super().update(batch, steps)
        if metrics and self.config.reanalysis_workers:
            counts = torch.tensor([self._reanalyzer.delegated_count, self._reanalyzer.total_count])
            delegated_count, total_count = self.peers.sum(counts).tolist()
            metrics["reanalysis_by_workers"] = delegated_count / max(1, total_count)
        return metrics

    def sample_batch(self, minibatch_count: int) -> tuple[np.ndarray, Sequences]:
        shape = minibatch_count, self._local_minibatch_size - self._reanalyzed_count
        start_rows = self._replay.sample_indices(self._rng.random(shape)).reshape(shape)
        if self._reanalyzed_count:
            start_rows = np.hstack([self._reanalyzer.sample_indices(minibatch_count), start_rows])
        return start_rows.ravel(), self._replay.get_sequences(start_rows.ravel())

    @torch.no_grad()
    def compute_targets(self, batch: Sequences) -> UnrollTargets:
        """A terminal state is absorbing: all later actions have a reward and a value of 0."""
        target, support = self._target.model, self.actor.model.value_support
        valid, next_states = batch.valid_mask, target.encode_observation(batch.next_observations)
        next_values = target.predict(next_states).values.view_as(valid)
        values = (batch.returns + batch.discounts * next_values) * valid
        rewards = (batch.steps["reward"] / self.reward_scale.value * valid).roll(1, 1)
        has_value = valid | batch.absorbing_mask
        has_reward = has_value.roll(1, 1)
        has_reward[:, 0] = False
        (action_name,) = self.spec.actions
        actions = batch.steps[action_name].view_as(valid)
        return UnrollTargets(
            batch.first_observations,
            batch.weights,
            torch.where(valid, actions, torch.randint_like(actions, target.action_count)),
            support.squash(torch.stack([rewards, values], 2)),
            torch.stack([has_reward, has_value], 2),
            batch.steps["policy"] * valid[..., None],
        )

    def learn(self, batch: UnrollTargets) -> dict[str, Tensor]:
        model, support, config = self.actor.model, self.actor.model.value_support, self.config
        states = [model.encode_observation(batch.first_observations)]
        for actions in batch.actions.unbind(1)[:-1]:
            # Halving the gradient at each step keeps its sum over the unroll bounded.
            states.append(model.apply_dynamics(states[-1].lerp(states[-1].detach(), 0.5), actions))
        reward_value_logits, policy_logits = model(torch.stack(states, 1))
        cross_entropy = support.compute_loss(reward_value_logits, batch.rewards_and_values)
        reward_loss, value_loss = (cross_entropy * batch.valid_mask).mean(1).unbind(1)
        log_policy = policy_logits.log_softmax(2)
        policy_loss = -(batch.policies * log_policy).sum(2).mean(1)
        # Search sharpens the policy even on noise, so without an entropy bonus it stops exploring.
        entropy = -(log_policy.exp() * log_policy).sum(2)
        losses = reward_loss + config.value_weight * value_loss + policy_loss
        losses = losses - config.entropy * (entropy * batch.policies.sum(2)).mean(1)
        self._optimizer.step(losses.dot(batch.weights))
        self._target.soft_update(tau=1 / config.target_period)
        with torch.no_grad():
            values = support.decode_values(reward_value_logits[:, 0, 1])  # of the first step
            errors = support.squash(values) - batch.rewards_and_values[:, 0, 1]
            return {
                "error": errors.abs(),
                "reward_loss": reward_loss,
                "value_loss": value_loss,
                "policy_loss": policy_loss,
                "entropy": entropy[:, 0],
                "value": values,
            }
