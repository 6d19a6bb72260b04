"""CMA-ES (Hansen, 2016): an evolution strategy that adapts the covariance of its noise."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import Config, ExplorationConfig, Options
from asyncrl.errors import OptionError
from asyncrl.learner.evolution import Evolution
from asyncrl.models.es_policy import EvolutionActor, count_parameters
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import EnvSpec

_DEFAULTS: Options = {"hidden": (12, 12), "exploration": 1.0, "envs": 32}
_MAX_PARAMETERS = 1000  # the cost of a generation is cubic in the parameter count
_MIN_MEMBERS = 4
_JITTER = 1e-12  # relative to each variance; keeps rounding from making the covariance singular
_SIGMA_RANGE = 1e-12, 1e6  # if all samples have equal fitness, sigma drifts without bound


class Cmaes(Evolution):
    option_groups = (ExplorationConfig,)

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self._cma = CMAState(self.actor.model.mean.detach().cpu(), config.exploration, config.envs)
        self._sample_members()

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        return Evolution.get_default_options(spec, device) | _DEFAULTS

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        config = Evolution.resolve_config(config, spec, user_options)
        if (parameter_count := count_parameters(config, spec)) > _MAX_PARAMETERS:
            raise OptionError(
                f"--algo cmaes supports at most {_MAX_PARAMETERS:,} parameters, and this network "
                f"has {parameter_count:,}; lower --hidden, or use es"
            )
        if config.envs < _MIN_MEMBERS:
            raise OptionError(f"--algo cmaes needs --envs {_MIN_MEMBERS} or more")
        return config

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> EvolutionActor:
        return EvolutionActor(config, spec, publishes_members=True)

    def evolve(self, returns: Tensor, steps: int) -> None:
        self._cma.update(returns)
        self._sample_members()

    def state_dict(self) -> dict[str, Any]:
        search_state = {name: tensor.clone() for name, tensor in self._cma.get_tensors().items()}
        return super().state_dict() | {"search": search_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, tensor in self._cma.get_tensors().items():
            tensor.copy_(state["search"][name])
        self._sample_members()

    def _sample_members(self) -> None:
        model, rng = self.actor.model, np.random.default_rng(self.get_generation_seed())
        noise = torch.from_numpy(rng.standard_normal(model.members.shape))
        model.members.copy_(self._cma.sample(noise))
        model.mean.data.copy_(self._cma.mean)


class CMAState:
    """The search distribution N(mean, sigma^2 covariance), in the notation of Hansen's tutorial.

    It uses negative recombination weights (active CMA), and the Cholesky factor of the covariance
    instead of its eigendecomposition.

    Args:
        mean: [n] initial mean.
        sigma: Initial step size.
        sample_count: The population size, lambda.
    """

    def __init__(self, mean: Tensor, sigma: float, sample_count: int) -> None:
        n = len(mean)
        self.mean, self.sigma = mean.double(), torch.tensor(sigma, dtype=torch.float64)
        self.covariance = torch.eye(n, dtype=torch.float64)
        # The evolution paths: moving averages of the mean's steps, as taken and whitened.
        self._p_c, self._p_sigma = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        self._generation = torch.tensor(0)

        raw_weights = ((sample_count + 1) / 2 / torch.arange(1, sample_count + 1).double()).log()
        positive, negative = raw_weights.clamp(min=0), raw_weights.clamp(max=0)
        self._mu_eff = mu_eff = _compute_effective_count(positive)
        self._c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        self._c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        self._d_sigma = 1 + self._c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
        self._c_1 = c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
        self._c_mu = c_mu = min(2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff), 1 - c_1)
        alpha_mu_eff = 1 + 2 * _compute_effective_count(negative) / (mu_eff + 2)
        alpha_positive_definite = (1 - c_1 - c_mu) / (n * c_mu)
        alpha = min(1 + c_1 / c_mu, alpha_mu_eff, alpha_positive_definite)
        self._weights = positive / positive.sum() - alpha * negative / negative.sum()

    def sample(self, noise: Tensor) -> Tensor:
        """Transform [sample_count, n] standard normal `noise` to samples of the distribution."""
        self._z, self._y = noise, noise @ torch.linalg.cholesky(self.covariance).T
        return self.mean + self.sigma * self._y

    def update(self, fitness: Tensor) -> None:
        """Adapt the distribution to the [sample_count] `fitness` of the last samples; maximizes."""
        self._generation += 1
        order, n = fitness.argsort(descending=True, stable=True), len(self.mean)
        z, y, positive_weights = self._z[order], self._y[order], self._weights.clamp(min=0)
        self.mean += self.sigma * (positive_weights @ y)

        self._update_path(self._p_sigma, positive_weights @ z, self._c_sigma)
        expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
        norm_ratio = float(self._p_sigma.norm()) / expected_norm
        self.sigma *= math.exp(self._c_sigma / self._d_sigma * (norm_ratio - 1))

        # While sigma is far too small, h_sigma stalls p_c, which would inflate the covariance.
        bias_correction = math.sqrt(1 - (1 - self._c_sigma) ** (2 * int(self._generation)))
        h_sigma = norm_ratio / bias_correction < 1.4 + 2 / (n + 1)
        self._update_path(self._p_c, positive_weights @ y * h_sigma, self._c_c)
        delta = (1 - h_sigma) * self._c_c * (2 - self._c_c)
        decay = 1 - self._c_1 * (1 - delta) - self._c_mu * self._weights.sum()
        weights = self._weights * torch.where(positive_weights > 0, 1, n / z.square().sum(1))
        self.covariance.addmm_(y.T * weights, y, beta=float(decay), alpha=self._c_mu)
        self.covariance.addr_(self._p_c, self._p_c, alpha=self._c_1)
        self._normalize_covariance()

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `update` changes, by checkpoint key, without a copy."""
        return {
            "mean": self.mean, "sigma": self.sigma, "covariance": self.covariance,
            "covariance_path": self._p_c, "sigma_path": self._p_sigma,
            "generations": self._generation,
        }  # fmt: skip

    def _update_path(self, path: Tensor, step: Tensor, rate: float) -> None:
        """Add `step`, scaled so that under random selection `path` is distributed as one sample."""
        path.mul_(1 - rate).add_(step, alpha=math.sqrt(rate * (2 - rate) * self._mu_eff))

    def _normalize_covariance(self) -> None:
        """Move the covariance's scale into sigma, which leaves the distribution unchanged."""
        scale = self.covariance.diagonal().mul_(1 + _JITTER).mean().sqrt()
        self.covariance /= scale**2
        self._p_c /= scale
        self.sigma.mul_(scale).clamp_(*_SIGMA_RANGE)


def _compute_effective_count(weights: Tensor) -> float:
    return float(weights.sum().square() / weights.square().sum())
