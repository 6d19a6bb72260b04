"""The actor-critic loss and update of PPO, IMPALA and A2C. `_train_minibatch` is the loss."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.config import Config, Options
from asyncrl.errors import OptionError
from asyncrl.learner.adaptive_gamma import AdaptiveGamma
from asyncrl.learner.batch_statistics import (
    calibrate_reward_scaler,
    compute_global_moments,
    update_normalizers,
)
from asyncrl.learner.batchers import Batch, FifoBatcher, RotatingBatcher
from asyncrl.learner.optimizer import Optimizer, adapt_kl_factor, compute_lr
from asyncrl.learner.targets import bootstrap_truncations, compute_gae, compute_vtrace
from asyncrl.models.actor_critic import PolicyActor
from asyncrl.models.normalizer import Moments, RunningMeanStd
from asyncrl.protocols import Algorithm, ProcessGroup
from asyncrl.spec import SKIPPED, Arrays, EnvSpec
from asyncrl.utils.cuda_graph import CudaGraphFunction
from asyncrl.utils.tensors import copy_to_host

_MAX_LOG_RATIO = 20.0  # keeps the ratio of a very stale action finite
_ADVANTAGE_WINDOW_BATCHES = 20  # the advantages' variance is averaged over about this many batches


class GaeMinibatch(NamedTuple):
    """The loss's inputs, with one element per step.

    The fields are stacked between `_prepare_batch` and `_train_minibatch`, so that the shuffle is
    one operation and the CUDA graph copies one input.

    Attributes:
        weights: 0 for skipped steps. The others are equal, and sum to 1 over the global batch.
        behavior_log_probs: The actions' log-probabilities under the policy that sampled them.
        advantages, value_targets: Standardized.
    """

    weights: Tensor
    behavior_log_probs: Tensor
    advantages: Tensor
    value_targets: Tensor


class VtraceMinibatch(NamedTuple):
    """Like `GaeMinibatch`, with the inputs of V-trace, which depends on the current policy."""

    weights: Tensor
    behavior_log_probs: Tensor
    rewards: Tensor
    discounts: Tensor
    next_values: Tensor


class PolicyGradient(Algorithm):
    """The base of actor-critic algorithms, which differ in `gain` and in their default options."""

    mutable_hyperparameters: tuple[str, ...] = ("lr", "entropy", "value_weight")

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self.actor = actor = self.make_actor(config, spec)
        self.batcher = FifoBatcher(env_count)
        if config.rotation > 1:
            self.batcher = RotatingBatcher(env_count, config.rollout, config.rotation, actor.fields)
        self._model, self._kl_factor = actor.model, 1.0
        self._optimizer = Optimizer(self._model, peers, config.lr, config.max_grad_norm)
        self._input_names = [*spec.step_fields, *spec.action_fields, "state"]
        self._storage: Arrays = {}
        self._advantage_stats = RunningMeanStd(1).to(config.device)
        self._adaptive_gamma = AdaptiveGamma(peers)
        self._train_graph = CudaGraphFunction(self._train_minibatch, torch.device(config.device))

    @abstractmethod
    def gain(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return the [N] surrogate objective, which the policy maximizes.

        Args:
            ratio: [N] action probabilities, divided by those under the behavior policy.
            advantages: [N] standardized advantages.
        """

    def update(self, batch: Batch, steps: int) -> dict[str, float]:
        lr = compute_lr(self.config, steps, self._kl_factor)
        self._optimizer.lr.fill_(lr)
        self._storage = batch.storage
        if (inputs := self._prepare_batch(batch)) is None:
            return {}
        rows, stacked_inputs = batch.row_indices[:-1], torch.stack(inputs)
        for _ in range(self.config.epochs):
            minibatches = self._iterate_minibatches(rows, stacked_inputs)
            loss_terms = [self._train_graph(*minibatch) for minibatch in minibatches]
            self.version += len(loss_terms)
        # After training, so that the learner normalizes the batch as the actor did.
        update_normalizers(self.peers, self._model.iterate_normalizers(), batch)
        metrics = self._compute_metrics(torch.cat(loss_terms, 1))
        self._kl_factor = adapt_kl_factor(self.config, self._kl_factor, metrics["kl"])
        if (gamma := self._get_gamma()) < self.config.gamma:
            metrics["gamma"] = gamma
        return metrics | {"lr": lr}

    def _train_minibatch(self, rows: Tensor, stacked_inputs: Tensor) -> Tensor:
        """Take one gradient step on L^CLIP - c1 L^VF + c2 S (Schulman et al., 2017, eq. 9).

        Args:
            rows: [sequence length, sequences] indices into the trajectory buffer.
            stacked_inputs: [fields, sequence length, sequences] fields of the minibatch.

        Returns:
            [5, N] per-step terms for `_compute_metrics`. A CUDA graph returns a single tensor.
        """
        config, model = self.config, self._model
        minibatch_class = GaeMinibatch if config.advantage == "gae" else VtraceMinibatch
        minibatch = minibatch_class._make(stacked_inputs.flatten(1))
        steps = Batch(self._storage, rows).gather(self._input_names)

        policy_outputs, values = model.unroll(steps, len(rows))
        log_probs, entropy = model.distribution.evaluate(policy_outputs, steps)
        log_ratio = (log_probs - minibatch.behavior_log_probs).clamp(max=_MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        if isinstance(minibatch, GaeMinibatch):
            advantages, value_targets = minibatch.advantages, minibatch.value_targets
        else:
            advantages, value_targets = self._compute_vtrace(minibatch, values, ratio, len(rows))

        surrogate = self.gain(ratio, advantages)  # L^CLIP in algorithms/appo.py
        value_loss = (values - value_targets).square()
        objective = surrogate.add(entropy, alpha=config.entropy)
        objective = objective.sub(value_loss, alpha=config.value_weight)
        minibatch_count = config.batch_size // config.minibatch
        self._optimizer.step(objective.dot(minibatch.weights) * -minibatch_count)
        with torch.no_grad():
            return torch.stack([minibatch.weights, surrogate, value_loss, entropy, log_ratio])

    def _prepare_batch(self, batch: Batch) -> GaeMinibatch | VtraceMinibatch | None:
        """Return the loss's [T, B] inputs, or None if every step of the global batch is skipped."""
        config, outcomes, values = self.config, batch.outcomes, batch["value"]
        rewards, done_flags = outcomes["reward"], outcomes["done_flags"]
        if config.reward_clip:
            rewards.clamp_(-config.reward_clip, config.reward_clip)
        final_values, valid_mask = outcomes["final_value"], (done_flags & SKIPPED) == 0
        if config.normalize_returns and (scaler := self._model.reward_scaler):
            calibrate_reward_scaler(self.peers, scaler, rewards * valid_mask)
            rewards = scaler(rewards)
        if config.adapt_gamma:
            self._adaptive_gamma.update(done_flags)
        gamma = self._get_gamma()
        rewards, discounts = bootstrap_truncations(rewards, done_flags, final_values, gamma)
        rewards = torch.where(valid_mask, rewards, values[:-1])  # a skipped step's TD error is 0
        advantages, value_targets = compute_gae(rewards, discounts, values, config.gae_lambda)

        samples = torch.stack([advantages, value_targets]).flatten(1).t()
        moments = compute_global_moments(self.peers, samples, valid_mask.flatten())
        if not (valid_count := moments.sample_count[0]):
            return None
        self._update_statistics(*map(Moments._make, torch.stack(moments).t().unsqueeze(2)))
        weights, log_probs = valid_mask / valid_count.float(), batch["log_prob"][:-1]
        if config.advantage == "vtrace":
            return VtraceMinibatch(weights, log_probs, rewards, discounts, values[1:])
        return GaeMinibatch(weights, log_probs, *self._standardize(advantages, value_targets))

    def _get_gamma(self) -> float:
        max_gamma = self._adaptive_gamma.get_max_gamma() if self.config.adapt_gamma else 1
        return min(self.config.gamma, max_gamma)

    def _update_statistics(self, advantage_moments: Moments, return_moments: Moments) -> None:
        # The variance of one batch alone would amplify the noise of a batch without rewards.
        self._advantage_stats.count.clamp_(max=_ADVANTAGE_WINDOW_BATCHES * self.config.batch_size)
        self._advantage_stats.mean.copy_(advantage_moments.mean)
        self._advantage_stats.update(advantage_moments)
        if self.config.normalize_returns:
            if self.config.recenter_returns:
                # Otherwise a drop in returns gives rare states the most negative advantages.
                self._model.returns.mean.copy_(return_moments.mean)
            self._model.returns.update(return_moments)

    @torch.no_grad()
    def _compute_vtrace(
        self, minibatch: VtraceMinibatch, values: Tensor, ratio: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Return standardized advantages and value targets for sequences of `length` steps."""
        rewards = minibatch.rewards.view(length, -1)
        discounts = minibatch.discounts.view_as(rewards)
        bootstrap_values = minibatch.next_values[-rewards.shape[1] :]
        values = torch.cat([self._model.returns.denormalize(values), bootstrap_values])
        ratio = (ratio * (minibatch.weights > 0)).view_as(rewards)
        advantages, value_targets = compute_vtrace(
            rewards, discounts, values.view(length + 1, -1), ratio, self.config.gae_lambda
        )
        return self._standardize(advantages.flatten(), value_targets.flatten())

    def _standardize(self, advantages: Tensor, value_targets: Tensor) -> tuple[Tensor, Tensor]:
        advantages = self._advantage_stats.standardize(advantages)
        return advantages, self._model.returns.standardize(value_targets)

    def _iterate_minibatches(self, rows: Tensor, inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffle the sequences of [T, B] `rows` and [fields, T, B] `inputs`, and split them."""
        rows = rows.reshape(self.config.sequence_length, -1)
        order = torch.randperm(rows.shape[1], device=rows.device)
        inputs = inputs.view(-1, rows.shape[1]).index_select(1, order).view(-1, *rows.shape)
        rows, count = rows.index_select(1, order), self.config.batch_size // self.config.minibatch
        return zip(rows.tensor_split(count, 1), inputs.tensor_split(count, 2), strict=True)

    def _compute_metrics(self, loss_terms: Tensor) -> dict[str, float]:
        """Average the concatenated results of `_train_minibatch` over the global batch."""
        weights, *terms, log_ratio = loss_terms
        approx_kl = log_ratio.expm1() - log_ratio  # an estimator that is never negative
        means = self.peers.sum((torch.stack([*terms, approx_kl]) * weights).sum(1))
        surrogate, value_loss, entropy, kl = means.tolist()
        return {"policy_loss": -surrogate, "value_loss": value_loss, "entropy": entropy, "kl": kl}

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        """Select the valid minibatch size nearest to the default, and keep a given gamma."""
        # A stored config.toml has both options, so there only a changed gamma counts as given.
        is_gamma_given = "gamma" in user_options and "adapt_gamma" not in user_options
        if is_gamma_given or config.gamma != Config.gamma:
            config = replace(config, adapt_gamma=False)
        if config.envs % config.rotation:
            raise OptionError(f"--rotation {config.rotation} must divide the {config.envs} envs")
        length, batch_size = config.sequence_length, config.batch_size
        sizes = [length * divisor for divisor in _list_divisors(batch_size // length)]
        nearest = sorted(sizes, key=lambda size: abs(size - config.minibatch))[:2]
        if "minibatch" in user_options and nearest[0] != config.minibatch:
            condition = f" and be a multiple of the sequence length {length}" if length > 1 else ""
            raise OptionError(
                f"--minibatch {config.minibatch} must divide the batch of {config.envs} envs x "
                f"{config.rollout} steps{condition}; try {' or '.join(map(str, sorted(nearest)))}"
            )
        return replace(config, minibatch=nearest[0])

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        return set() if config.normalize_returns else {"recenter_returns"}

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> PolicyActor:
        return PolicyActor(config, spec)

    def set_hyperparameters(self, config: Config) -> None:
        super().set_hyperparameters(config)
        self._train_graph.recapture()

    def state_dict(self) -> dict[str, Any]:
        advantages = {k: copy_to_host(v) for k, v in self._advantage_stats.state_dict().items()}
        state = {"kl_factor": self._kl_factor, "advantages": advantages}
        if self.config.adapt_gamma:
            state["adaptive_gamma"] = self._adaptive_gamma.state_dict()
        return self._optimizer.state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
        self._advantage_stats.load_state_dict(state["advantages"])
        if "adaptive_gamma" in state:
            self._adaptive_gamma.load_state_dict(state["adaptive_gamma"])
        self.version, self._kl_factor = state["adam_steps"], state["kl_factor"]


def _list_divisors(number: int) -> list[int]:
    small_divisors = [i for i in range(1, math.isqrt(number) + 1) if number % i == 0]
    return sorted({*small_divisors, *(number // divisor for divisor in small_divisors)})
