"""Policies and critics for bounded continuous actions, flattened to [N, action_size] in [-1, 1]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.config import Config, ModelConfig
from asyncrl.models.encoders import Encoder
from asyncrl.models.layers import FastModule, InputLinear, ScaledLinear, get_compute_dtype
from asyncrl.models.off_policy_actor import (
    OffPolicyActor,
    OffPolicyNetwork,
    ScheduledExplorationActor,
)
from asyncrl.spec import Arrays, EnvSpec, Field

_LOG_STD_RANGE = (-5.0, 2.0)
_INITIAL_TEMPERATURE = 0.2
_LOG_PROB_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


def get_action_size(spec: EnvSpec) -> int:
    return sum(leaf.size for leaf in spec.actions.values())


def concatenate_actions(spec: EnvSpec, step: Arrays) -> Tensor:
    """Return the action fields of `step` as [N, action_size]."""
    columns = [step[name].view(-1, leaf.size) for name, leaf in spec.actions.items()]
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


def split_actions(spec: EnvSpec, actions: Tensor) -> Arrays:
    """Invert `concatenate_actions`."""
    columns = actions.split([leaf.size for leaf in spec.actions.values()], 1)
    pairs = zip(spec.actions.items(), columns, strict=True)
    return {name: values.reshape(-1, *leaf.shape) for (name, leaf), values in pairs}


class Critic(FastModule):
    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(config, spec.observations)
        dtype = get_compute_dtype(config)
        self.action = InputLinear(get_action_size(spec), config.hidden[0], dtype)
        self.head = ScaledLinear(self.encoder.size, 1, gain=1)

    def forward(self, step: Arrays, actions: Tensor) -> Tensor:
        """Return the [N] Q-values of `actions`."""
        return self.head(self.encoder(step, self.action(actions)).float())[:, 0]


class TwinCritics(FastModule):
    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.first, self.second = Critic(config, spec), Critic(config, spec)
        self.to(config.device)

    def forward(self, step: Arrays, actions: Tensor) -> Tensor:
        """Return both critics' Q-values of `actions`, as [2, N]."""
        return torch.stack([self.first(step, actions), self.second(step, actions)])

    def compute_min_q(self, step: Arrays, actions: Tensor) -> Tensor:
        """Return the [N] minimum of the two Q-values of `actions`."""
        return torch.minimum(self.first(step, actions), self.second(step, actions))


class SquashedGaussianPolicy(OffPolicyNetwork):
    """The tanh of a Gaussian whose mean and standard deviation depend on the observation."""

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.action_size = get_action_size(spec)
        self.head = ScaledLinear(self.encoder.size, 2 * self.action_size, gain=0.01)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_INITIAL_TEMPERATURE)))

    def forward(self, step: Arrays) -> tuple[Tensor, Tensor]:
        """Return the means and log standard deviations, each [N, action_size]."""
        means, log_stds = self.head(self.encoder(step).float()).chunk(2, 1)
        return means, log_stds.clamp(*_LOG_STD_RANGE)

    def sample(self, step: Arrays) -> tuple[Tensor, Tensor]:
        """Return reparameterized [N, action_size] actions and their [N] log-probabilities."""
        means, log_stds = self(step)
        noise = torch.randn_like(means)
        pre_tanh = torch.addcmul(means, noise, log_stds.exp())
        # log(1 - tanh(x)^2) is 2 * (log 2 - x - softplus(-2x)), which stays finite.
        log_jacobians = (pre_tanh + F.softplus(-2 * pre_tanh)).mul(2) - log_stds
        log_probs = torch.addcmul(log_jacobians, noise, noise, value=-0.5) - _LOG_PROB_OFFSET
        return pre_tanh.tanh(), log_probs.sum(1)


class SquashedGaussianActor(OffPolicyActor):
    """Records the `log_prob` of each sampled action."""

    model: SquashedGaussianPolicy

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__(SquashedGaussianPolicy(config, spec), spec, config.device)
        self.fields = self.fields | {"log_prob": Field((), "float32")}

    def select_actions(self, step: Arrays, greedy: bool) -> Arrays:
        if greedy:
            return split_actions(self._spec, self.model(step)[0].tanh())
        actions, log_probs = self.model.sample(step)
        return split_actions(self._spec, actions) | {"log_prob": log_probs}


class DeterministicPolicy(OffPolicyNetwork):
    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.head = ScaledLinear(self.encoder.size, get_action_size(spec), gain=0.01)

    def forward(self, step: Arrays) -> Tensor:
        """Return [N, action_size] actions."""
        return self.head(self.encoder(step).float()).tanh()


class GaussianNoiseActor(ScheduledExplorationActor):
    """Adds noise to a deterministic policy. The exploration rate is its standard deviation."""

    model: DeterministicPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(DeterministicPolicy(config, spec), spec, config.device, config)

    def select_actions(self, step: Arrays, greedy: bool) -> Arrays:
        actions = self.model(step)
        if not greedy:
            noise = torch.randn_like(actions)
            actions = torch.addcmul(actions, noise, self.get_exploration(step)).clamp_(-1, 1)
        return split_actions(self._spec, actions)
