"""Population-based training (Jaderberg et al., 2017): the worst copy the best, and mutate."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from asyncrl.config import Config, Options
from asyncrl.errors import OptionError
from asyncrl.learner.algorithms import create_algorithm, resolve_algorithm
from asyncrl.learner.batchers import SplitBatcher
from asyncrl.learner.episode_stats import EpisodeStats
from asyncrl.learner.multi_agent import get_member_algorithm_class
from asyncrl.models.multi_policy import PopulationActor
from asyncrl.protocols import Algorithm, Chunk, EpisodeUpdate, ProcessGroup
from asyncrl.spec import EnvSpec

# A perturbation multiplies or divides each hyperparameter by up to this factor.
_MAX_INITIAL_FACTOR, _MAX_MUTATION_FACTOR = 3.0, 1.5
_REPLACED_FRACTION = 0.25
_MIN_EPISODES = 10  # per member and generation, before a selection

type Factors = dict[str, float]
"""A member's hyperparameters as multiples of the run's, which may change on a resume."""


@dataclass
class Member:
    algorithm: Algorithm
    factors: Factors
    episodes: EpisodeStats = field(default_factory=EpisodeStats)


class Population(Algorithm):
    """Trains `config.policies` members. Env i belongs to member i modulo that count.

    Selection and mutation depend only on the seed and on the global batch, so all ranks agree.
    """

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self._generation, self._next_selection_step, self._lineage = 0, config.generation_steps, ""
        self._members, cls, count = [], get_member_algorithm_class(config, spec), config.policies
        for factors in map(self._get_initial_factors, range(count)):
            member_config = get_member_config(config, factors)
            algorithm = create_algorithm(cls, member_config, spec, peers, env_count // count)
            self._members.append(Member(algorithm, factors))
        self.actor = PopulationActor([member.algorithm.actor for member in self._members])
        batchers = [member.algorithm.batcher for member in self._members]
        splitters = [partial(_select_member_envs, index, count) for index in range(count)]
        self.batcher = SplitBatcher(env_count, batchers, splitters)

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        if not resolve_algorithm(config.algo).mutable_hyperparameters:
            raise OptionError(f"--policies: --algo {config.algo} has no mutable hyperparameters")
        if config.policy_lrs and not config.lr:
            raise OptionError("--policy-lrs cannot be combined with --lr 0")
        cls, member_config = get_member_algorithm_class(config, spec), get_member_config(config, {})
        resolved = cls.resolve_config(member_config, spec, user_options)
        return replace(resolved, policies=config.policies, envs=config.envs, steps=config.steps)

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> PopulationActor:
        cls, member_config = get_member_algorithm_class(config, spec), get_member_config(config, {})
        actors = [cls.make_actor(member_config, spec) for _ in range(config.policies)]
        return PopulationActor(actors)

    @property
    def best_index(self) -> int:
        return max(range(len(self._members)), key=self._get_return_mean)

    def update(self, batch: list[Any], steps: int) -> dict[str, float]:
        """Update all members, replace any that diverged, and return the best member's metrics."""
        member_steps, pairs = steps // len(self._members), zip(self._members, batch, strict=True)
        metrics = [member.algorithm.update(shard, member_steps) for member, shard in pairs]
        finite_indices = [i for i, m in enumerate(metrics) if all(map(math.isfinite, m.values()))]
        if not finite_indices:
            return metrics[0]
        best_index = max(finite_indices, key=self._get_return_mean)
        for index in sorted(set(range(len(metrics))) - set(finite_indices)):
            self._replace_member(index, best_index, steps, "diverged")
        is_due = self.config.generation_steps and member_steps >= self._next_selection_step
        if is_due and all(m.episodes.reported_count >= _MIN_EPISODES for m in self._members):
            self._run_selection(steps)
            self._next_selection_step = member_steps + self.config.generation_steps
        self.version = self._members[0].algorithm.version
        return metrics[best_index]

    def record_episodes(self, update: EpisodeUpdate) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for index, member in enumerate(self._members):
            member.episodes.add_episodes(update.select_envs(slice(index, None, len(self._members))))
            values = _scale_hyperparameters(self.config, member.factors)
            values["return_mean"] = member.episodes.return_mean
            metrics |= {f"member{index}/{k}": v for k, v in values.items() if v is not None}
        return {"best_member": self.best_index, "generation": self._generation} | metrics

    def get_reported_returns(self) -> Sequence[float]:
        return self._members[self.best_index].episodes.recent_returns

    def state_dict(self) -> dict[str, Any]:
        members = [
            m.algorithm.state_dict() | {"factors": m.factors} | m.episodes.state_dict()
            for m in self._members
        ]
        return {
            "members": members, "best_member": self.best_index, "lineage": self._lineage,
            "generation": self._generation, "next_selection": self._next_selection_step,
        }  # fmt: skip

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for member, saved in zip(self._members, state["members"], strict=True):
            self._load_member(member, saved, saved["factors"])
            member.episodes = EpisodeStats.from_state(saved)
        self._lineage, self._generation = state["lineage"], state["generation"]
        self._next_selection_step = state["next_selection"]
        self.version = self._members[0].algorithm.version

    def _run_selection(self, steps: int) -> None:
        """Apply truncation selection to the mean returns of the current generation."""
        episodes = [member.episodes for member in self._members]
        fitness = [fmean(stats.recent_returns[-stats.reported_count :]) for stats in episodes]
        ranked = sorted(range(len(fitness)), key=fitness.__getitem__)
        replaced_count = max(1, int(len(ranked) * _REPLACED_FRACTION))
        for worse, better in zip(ranked[:replaced_count], reversed(ranked), strict=False):
            if fitness[better] > fitness[worse]:
                self._replace_member(worse, better, steps, "selection")
        for member in self._members:
            member.episodes.reported_count = 0
        self._generation += 1

    def _replace_member(self, index: int, parent_index: int, steps: int, cause: str) -> None:
        """Copy the parent's state to member `index`, mutate it, and record that in the lineage."""
        member, parent = self._members[index], self._members[parent_index]
        factors = self._perturb_factors(parent.factors, _MAX_MUTATION_FACTOR, index, steps)
        self._load_member(member, parent.algorithm.state_dict(), factors)
        event = {"steps": steps, "member": index, "parent": parent_index, "cause": cause}
        event["member_return"] = member.episodes.return_mean
        event["parent_return"] = parent.episodes.return_mean
        self._lineage += json.dumps(event | _scale_hyperparameters(self.config, factors)) + "\n"
        member.episodes = EpisodeStats(0, parent.episodes.recent_returns)
        member.episodes.exclude_episodes_before(steps)  # the replaced weights started them

    def _load_member(self, member: Member, state: dict[str, Any], factors: Factors) -> None:
        member.factors = factors
        member.algorithm.load_state_dict(state)
        member.algorithm.set_hyperparameters(get_member_config(self.config, factors))

    def _get_initial_factors(self, index: int) -> Factors:
        factors = dict.fromkeys(resolve_algorithm(self.config.algo).mutable_hyperparameters, 1.0)
        if self.config.policy_lrs:
            return factors | {"lr": self.config.policy_lrs[index] / self.config.lr}
        return self._perturb_factors(factors, _MAX_INITIAL_FACTOR, index, 0) if index else factors

    def _perturb_factors(self, factors: Factors, limit: float, index: int, steps: int) -> Factors:
        """Multiply each factor by a log-uniform sample between 1 / `limit` and `limit`."""
        rng = np.random.default_rng([self.config.seed, index, steps])
        return {name: factor * limit ** rng.uniform(-1, 1) for name, factor in factors.items()}

    def _get_return_mean(self, index: int) -> float:
        return fmean(self._members[index].episodes.recent_returns or [-math.inf])


def get_member_config(config: Config, factors: Factors) -> Config:
    """Return a member's config, with its hyperparameters and its fraction of the envs and steps."""
    count, hyperparameters = config.policies, _scale_hyperparameters(config, factors)
    steps = config.steps and math.ceil(config.steps / count)
    return replace(config, policies=1, envs=config.envs // count, steps=steps, **hyperparameters)


def _scale_hyperparameters(config: Config, factors: Factors) -> Options:
    return {name: getattr(config, name) * factor for name, factor in factors.items()}


def _select_member_envs(index: int, member_count: int, chunk: Chunk) -> Chunk:
    env_slice = slice(chunk.env_slice.start // member_count, chunk.env_slice.stop // member_count)
    row_indices = chunk.row_indices[:, index::member_count]
    return replace(chunk, row_indices=row_indices, env_slice=env_slice, release=lambda: None)
