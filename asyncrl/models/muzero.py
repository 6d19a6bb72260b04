"""MuZero's representation, dynamics and prediction networks, and the actor that searches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.config import MuZeroConfig
from asyncrl.models.layers import FastModule, ScaledLinear
from asyncrl.models.mcts import Prediction, TreeSearch
from asyncrl.models.off_policy_actor import OffPolicyActor, OffPolicyNetwork
from asyncrl.models.q_network import masked_argmax
from asyncrl.spec import ACTION_MASK, Arrays, EnvSpec, Field

_BIN_COUNT, _MAX_SQUASHED = 61, 9.0  # bins are evenly spaced in [-_MAX_SQUASHED, _MAX_SQUASHED]
_LINEAR_RANGE = 0.5  # squashing is linear below this scaled value, and logarithmic above it
MAX_VALUE = _LINEAR_RANGE * math.sinh(_MAX_SQUASHED)  # about 2,000


class CategoricalSupport(FastModule):
    """Represents rewards and values as categorical distributions over bins.

    A scaled value is a reward or value divided by the learner's reward scale. The bins cover scaled
    values up to `MAX_VALUE`, and are evenly spaced after `squash`.

    Args:
        is_unbiased: Interpolate and average the scaled values themselves. The mean of squashed
            values underweights rare large ones.
    """

    def __init__(self, is_unbiased: bool) -> None:
        super().__init__()
        self._is_unbiased = is_unbiased
        support = torch.linspace(-_MAX_SQUASHED, _MAX_SQUASHED, _BIN_COUNT)
        self.support = nn.Buffer(_unsquash(support) if is_unbiased else support, persistent=False)

    def squash(self, scaled_values: Tensor) -> Tensor:
        return (scaled_values / _LINEAR_RANGE).asinh()

    def decode_values(self, logits: Tensor) -> Tensor:
        """Return the scaled values that [..., bins] `logits` represent."""
        means = logits.softmax(-1) @ self.support
        return means if self._is_unbiased else _unsquash(means)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy of [..., bins] `logits` with two-hot squashed `targets`."""
        positions = (targets + _MAX_SQUASHED) * ((_BIN_COUNT - 1) / (2 * _MAX_SQUASHED))
        floors = positions.clamp(0, _BIN_COUNT - 2).long()
        bins = torch.stack([floors, floors + 1], -1)
        lower, upper = self.support[bins].unbind(-1)
        values = _unsquash(targets) if self._is_unbiased else targets
        upper_weights = ((values - lower) / (upper - lower)).clamp_(0, 1)
        log_probs = logits.log_softmax(-1).gather(-1, bins)
        return -log_probs[..., 0].lerp(log_probs[..., 1], upper_weights)


class WorldModel(OffPolicyNetwork):
    """Everything but the encoder is fp32, since search depends on small value differences."""

    def __init__(self, config: MuZeroConfig, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        ((self.action_count,),) = (leaf.counts for leaf in spec.actions.values())
        size = self.encoder.size
        self.value_support = CategoricalSupport(is_unbiased=config.value_support == "unbiased")
        self.action_table = nn.Parameter(torch.randn(self.action_count, size))
        self.dynamics_in = ScaledLinear(size, size)
        self.dynamics_out = ScaledLinear(size, size, gain=0.5)
        self.prediction = ScaledLinear(size, size)
        self.heads = ScaledLinear(size, 2 * _BIN_COUNT + self.action_count, gain=0)

    def encode_observation(self, step: Arrays) -> Tensor:
        """Return the [N, size] latent states of the observations in `step`."""
        return _normalize_states(self.encoder(step).float())

    def apply_dynamics(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the latent states that follow the [N, size] `states` after the [N] `actions`."""
        hidden = self.dynamics_in(states) + self.action_table.index_select(0, actions)
        return _normalize_states(states + self.dynamics_out(hidden.relu_()))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return [..., 2, bins] logits of the last reward and the value, and the policy logits."""
        outputs = self.heads(self.prediction(states).relu_())
        support_logits, policy_logits = outputs.split_with_sizes(
            [2 * _BIN_COUNT, self.action_count], -1
        )
        return support_logits.unflatten(-1, (2, _BIN_COUNT)), policy_logits

    def predict(self, states: Tensor) -> Prediction:
        """Return the prediction for [N, size] `states`, with scaled rewards and values."""
        support_logits, policy_logits = self(states)
        rewards, values = self.value_support.decode_values(support_logits).unbind(1)
        return Prediction(states, rewards, values, policy_logits)

    def recurrent_inference(self, states: Tensor, actions: Tensor) -> Prediction:
        """Predict the successors of [N, size] `states` under [N] `actions`."""
        return self.predict(self.apply_dynamics(states, actions))


class MuZeroActor(OffPolicyActor):
    """Selects actions by tree search, and records each search's improved policy as a target."""

    model: WorldModel
    waits_for_device = True

    def __init__(self, config: MuZeroConfig, spec: EnvSpec) -> None:
        super().__init__(WorldModel(config, spec), spec, config.device)
        self.policy_target_fields = {"policy": Field((self.model.action_count,), "float32")}
        self.fields = self.fields | self.policy_target_fields
        inference, use_gumbel = self.model.recurrent_inference, config.search == "gumbel"
        self._search = TreeSearch(inference, config.simulations, config.gamma, use_gumbel)

    @torch.no_grad()
    def select_actions(self, step: Arrays, greedy: bool) -> Arrays:
        ((name, leaf),) = self._spec.actions.items()
        states = self.model.encode_observation(step)
        if torch.compiler.is_exporting():  # a graph can contain the policy network, but no search
            return {name: masked_argmax(self.model(states)[1], step).view(-1, *leaf.shape)}
        result = self._search(self.model.predict(states), step.get(ACTION_MASK), greedy)
        return {name: result.actions.view(-1, *leaf.shape), "policy": result.policies}


def _unsquash(squashed: Tensor) -> Tensor:
    return squashed.sinh().mul_(_LINEAR_RANGE)


def _normalize_states(states: Tensor) -> Tensor:
    """Keep predicted states at the scale of encoded observations, at any search depth."""
    return F.layer_norm(states, states.shape[1:])
