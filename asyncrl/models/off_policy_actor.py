"""Base classes for the networks and actors of algorithms with a replay buffer."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from asyncrl.config import ExplorationConfig, ModelConfig
from asyncrl.models.encoders import Encoder
from asyncrl.models.layers import FastModule
from asyncrl.protocols import Actor
from asyncrl.spec import FINAL_PREFIX, Arrays, EnvSpec, Field


class OffPolicyNetwork(FastModule):
    """An encoder, and the `exploration` rate as a buffer, which is published with the weights."""

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(config, spec.observations)
        self.exploration = nn.Buffer(torch.tensor(1.0))


class OffPolicyActor(Actor):
    """Has no recurrent state. Records all env fields, including final observations."""

    model: OffPolicyNetwork

    def __init__(self, model: OffPolicyNetwork, spec: EnvSpec, device: str) -> None:
        self.model, self._spec, self.fields = model.to(device), spec, spec.fields

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        return self.select_actions(step, greedy), step["state"]

    @abstractmethod
    def select_actions(self, step: Arrays, greedy: bool) -> Arrays:
        """Return the actions and any other recorded fields, each [N, ...]."""

    def evaluate_final_observation(self, step: Arrays) -> Arrays:
        return {FINAL_PREFIX + name: step[name] for name in self._spec.observations}


class ScheduledExplorationActor(OffPolicyActor):
    """Explores at the rate `model.exploration`, which decays to `config.exploration`."""

    def __init__(
        self, model: OffPolicyNetwork, spec: EnvSpec, device: str, config: ExplorationConfig
    ) -> None:
        super().__init__(model, spec, device)
        self.fields = self.fields | {"env": Field((), "int64")}  # only training steps contain it
        self._final_exploration = torch.tensor(float(config.exploration), device=device)
        self._is_always_scheduled = config.evaluation_exploration == "scheduled"

    def get_exploration(self, step: Arrays) -> Tensor:
        """Outside training, return the final rate, so that a short run's agent is not random."""
        is_scheduled = "env" in step or self._is_always_scheduled
        return self.model.exploration if is_scheduled else self._final_exploration
