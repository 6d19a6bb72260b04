"""Evolution strategies (Salimans et al., 2017): mirrored weight noise and rank-based fitness.

Only the mean and a seed are published. Each process regenerates the noise from the seed.
"""

from typing import Any

import torch
from torch import Tensor

from asyncrl.config import Config, ExplorationConfig, OptimizerConfig, Options
from asyncrl.errors import OptionError
from asyncrl.learner.evolution import Evolution
from asyncrl.learner.optimizer import Optimizer, compute_lr
from asyncrl.models.es_policy import EvolutionActor
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import EnvSpec

_DEFAULTS: Options = {"hidden": (32,), "exploration": 0.3, "lr": 0.1}


class SeededNoiseActor(EvolutionActor):
    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec, publishes_members=False)
        self.model.register_buffer("seed", torch.tensor(0, device=config.device))
        self._sigma = config.exploration

    def generate_noise(self) -> Tensor:
        """Return [members, parameters] standard normal noise. Row 2i + 1 is minus row 2i."""
        member_count, parameter_count = self.model.members.shape
        generator = torch.Generator().manual_seed(int(self.model.get_buffer("seed")))
        half = torch.randn(member_count // 2, parameter_count, generator=generator)
        half = half.to(self.model.mean.device)
        return torch.stack([half, -half], 1).flatten(0, 1)

    def on_weights_updated(self) -> None:
        self.model.members.copy_(self.model.mean.detach() + self._sigma * self.generate_noise())


class Es(Evolution):
    actor: SeededNoiseActor
    option_groups = (ExplorationConfig, OptimizerConfig)

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        model = self.actor.model
        # Every rank has all returns, so the gradient needs no all-reduce.
        self._optimizer = Optimizer(model, SingleProcessGroup(), config.lr, config.max_grad_norm)
        model.get_buffer("seed").fill_(self.get_generation_seed())

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        return Evolution.get_default_options(spec, device) | _DEFAULTS

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        if config.envs % 2:
            raise OptionError(f"--algo es needs an even env count; try --envs {config.envs + 1}")
        if config.lr_schedule == "kl":
            raise OptionError("--algo es has no --lr-schedule kl; use linear or halving")
        return Evolution.resolve_config(config, spec, user_options)

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> SeededNoiseActor:
        return SeededNoiseActor(config, spec)

    def evolve(self, returns: Tensor, steps: int) -> None:
        model, ranks = self.actor.model, compute_centered_ranks(returns)
        gradient = ranks.to(model.mean) @ self.actor.generate_noise() / len(returns)
        self._optimizer.lr.fill_(compute_lr(self.config, steps))
        self._optimizer.step(-model.mean.dot(gradient))
        model.get_buffer("seed").fill_(self.get_generation_seed())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._optimizer.load_state_dict(state)


def compute_centered_ranks(values: Tensor) -> Tensor:
    """Map [N] `values` to ranks from -0.5 to 0.5. Ties get their mean rank, so they cancel out."""
    sorted_values = values.sort().values
    left, right = (torch.searchsorted(sorted_values, values, side=s) for s in ("left", "right"))
    return (left + right - 1) / (2 * (len(values) - 1)) - 0.5
