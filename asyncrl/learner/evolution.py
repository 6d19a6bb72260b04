"""The base of evolution strategies, in which each env evaluates one member of a population."""

from abc import abstractmethod
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import BatchConfig, Config, Options
from asyncrl.errors import OptionError, RunError
from asyncrl.learner.batch_statistics import update_normalizers
from asyncrl.learner.batchers import Batch, FifoBatcher
from asyncrl.learner.episode_stats import ReturnAccumulator, get_episode_end_mask
from asyncrl.models.es_policy import EvolutionActor
from asyncrl.models.validation import require_feedforward
from asyncrl.protocols import Algorithm, Chunk, ProcessGroup
from asyncrl.spec import EnvSpec
from asyncrl.utils.tensors import copy_to_host

# Envs cannot be reset for a new generation, so an episode counts if the generation took this
# fraction of its steps. Discarding long episodes that have just started would double the cost.
_MIN_GENERATION_FRACTION = 0.9
_MAX_EPISODE_STEPS = 100_000


class FitnessBatcher(FifoBatcher):
    """Accumulates each member's episode returns in the current generation.

    Attributes:
        sums_and_counts: [2, members] sums of returns and numbers of episodes, for this rank's envs.
    """

    def __init__(self, config: BatchConfig, env_count: int) -> None:
        super().__init__(env_count)
        self._member_count = count = config.envs
        self._returns, self._lengths = ReturnAccumulator(count), ReturnAccumulator(count)
        self.start_generation(0)

    def start_generation(self, version: int) -> None:
        self._version, self._generation_steps = version, ReturnAccumulator(self._member_count)
        self.sums_and_counts = np.zeros((2, self._member_count))

    def add_chunk(self, chunk: Chunk) -> None:
        super().add_chunk(chunk)
        batch, envs = Batch(chunk.storage, chunk.row_indices), chunk.env_slice
        rewards, done_flags = batch["reward"].cpu().numpy(), batch["done_flags"].cpu().numpy()
        ones, is_current = np.ones(rewards.shape), chunk.policy_version == self._version
        returns = self._returns.update(envs, rewards, done_flags)
        lengths = self._lengths.update(envs, ones, done_flags)
        generation_steps = self._generation_steps.update(envs, ones * is_current, done_flags)
        if lengths.max() > _MAX_EPISODE_STEPS:
            raise RunError(
                f"an episode exceeded {_MAX_EPISODE_STEPS:,} steps, and evolution strategies need "
                "complete episodes; give the env a time limit, or use --algo appo"
            )
        valid_mask = get_episode_end_mask(done_flags[1:])
        valid_mask &= generation_steps >= _MIN_GENERATION_FRACTION * lengths
        self.sums_and_counts[:, envs] += (returns * valid_mask).sum(0), valid_mask.sum(0)


class Evolution(Algorithm):
    """A generation ends when each member has completed an episode. `version` counts generations."""

    actor: EvolutionActor
    batcher: FitnessBatcher
    single_agent_only = True

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self.actor, self.batcher = self.make_actor(config, spec), FitnessBatcher(config, env_count)
        self._metrics: dict[str, float] = {}
        # Normalization must be constant within a generation, so this copy collects the statistics.
        self._next_inputs = deepcopy(self.actor.model.inputs)

    @abstractmethod
    def evolve(self, returns: Tensor, steps: int) -> None:
        """Write the next generation to the actor's model.

        Args:
            returns: [members] mean episode returns, which are equal on all ranks.
            steps: The run's env steps so far.
        """

    @staticmethod
    @abstractmethod
    def make_actor(config: Config, spec: EnvSpec) -> EvolutionActor: ...

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        network: Options = {"core": "none", "activation": "tanh"}
        return network | {"envs": 64, "rollout": 32, "lr_schedule": "constant"}

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        if Config in cls.option_groups:  # a subclass that declares no groups may read any option
            return set()
        exploration_options = {"exploration_steps", "evaluation_exploration"}
        return exploration_options | {"critic", "normalize_pixels", "minibatch"}

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        require_feedforward(config)
        if spec.has_images or config.encoder != "mlp":
            raise OptionError(f"--algo {config.algo} supports no images and no --encoder; use appo")
        if not config.exploration:
            raise OptionError(f"--algo {config.algo} needs a positive --exploration")
        if config.precision == "bf16":
            raise OptionError(f"--algo {config.algo} runs in fp32; omit --precision")
        return replace(config, precision="fp32")

    def update(self, batch: Batch, steps: int) -> dict[str, float]:
        update_normalizers(self.peers, self._next_inputs.iterate_normalizers(), batch)
        return_sums, episode_counts = self.peers.sum(torch.tensor(self.batcher.sums_and_counts))
        if episode_counts.all():
            self.version += 1
            self.evolve(returns := return_sums / episode_counts, steps)
            self.actor.model.inputs.load_state_dict(self._next_inputs.state_dict())
            self.batcher.start_generation(self.version)
            self._metrics["member_mean"] = returns.mean().item()
            self._metrics["member_best"] = returns.max().item()
        return self._metrics | {"generation": self.version}

    def get_generation_seed(self) -> int:
        """Return a seed for the current generation, which is equal on all ranks."""
        return int(np.random.SeedSequence([self.config.seed, self.version]).generate_state(1)[0])

    def state_dict(self) -> dict[str, Any]:
        weights = {k: copy_to_host(v) for k, v in self.actor.model.state_dict().items()}
        return {"generation": self.version, "model": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version, weights = state["generation"], dict(state["model"])
        if (members := weights.get("members")) is not None:  # --envs may change on a resume
            weights["members"] = members[torch.arange(self.config.envs) % len(members)]
        self.actor.model.load_state_dict(weights)
        self._next_inputs.load_state_dict(self.actor.model.inputs.state_dict())
        self.batcher.start_generation(self.version)
