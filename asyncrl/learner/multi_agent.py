"""Trains each team of a multi-agent env with a separate instance of a single-agent algorithm."""

from dataclasses import replace
from typing import Any

import torch

from asyncrl.config import Config, Options, RunConfig, TopologyConfig
from asyncrl.errors import OptionError
from asyncrl.learner.algorithms import create_algorithm, resolve_algorithm
from asyncrl.learner.batchers import Batch, SplitBatcher, StagingBuffer
from asyncrl.learner.policy_gradient import PolicyGradient
from asyncrl.models.multi_policy import IS_TRAINABLE, MultiAgentActor, assign_self_play_policies
from asyncrl.protocols import Actor, Algorithm, Chunk, ProcessGroup
from asyncrl.spec import SKIPPED, TERMINATED, EnvSpec, Schema, Team, get_team_field
from asyncrl.utils.tensors import allocate_empty_tensors, copy_to_host


class MultiAgentAlgorithm(Algorithm):
    """Wraps one `config.algo` per team, and maintains the pool of self-play opponents.

    `actor.model[0]` contains the teams' current policies, and the other entries are the pool.
    """

    actor: MultiAgentActor
    batcher: SplitBatcher

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self._algorithms, splitters, cls = [], [], resolve_algorithm(config.algo)
        for index, team in enumerate(spec.teams):
            team_config, column_count = get_team_config(config, team), env_count * len(team.agents)
            algorithm = create_algorithm(cls, team_config, team.spec, peers, column_count)
            self._algorithms.append(algorithm)
            fields = algorithm.actor.fields
            splitters.append(AgentTrajectorySplitter(config, index, team, fields, column_count))
        self.actor = _add_opponent_pool(config, spec, [a.actor for a in self._algorithms])
        self.batcher = SplitBatcher(env_count, [a.batcher for a in self._algorithms], splitters)
        self.batcher.nbytes += sum(splitter.nbytes for splitter in splitters)
        self._snapshot_count, self._snapshot_step = 0, 0  # the env step of the latest one

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        cls = resolve_algorithm(config.algo)
        if config.critic == "central" and not issubclass(cls, PolicyGradient):
            raise OptionError(f"--algo {config.algo} has no --critic central; use appo")
        if cls.single_agent_only:
            raise OptionError(f"--algo {config.algo} needs an env with one agent; use appo")
        if config.self_play and min(len(spec.agents), config.envs) < 2:
            raise OptionError("--self-play needs at least two agents and two --envs")
        if user_options.get("rotation", 1) > 1:
            raise OptionError("--rotation needs an env with one agent")
        if "rollout" not in user_options:
            config = replace(config, rollout=config.rollout * config.rotation)
        config = replace(config, rotation=1)
        for team in spec.teams:
            config = cls.resolve_config(config, team.spec, user_options | {"rotation": 1})
        return config

    @staticmethod
    def make_actor(config: Config, spec: EnvSpec) -> MultiAgentActor:
        return _add_opponent_pool(config, spec, _create_team_actors(config, spec))

    def set_hyperparameters(self, config: Config) -> None:
        super().set_hyperparameters(config)
        for algorithm, team in zip(self._algorithms, self.spec.teams, strict=True):
            algorithm.set_hyperparameters(get_team_config(config, team))

    def update(self, batch: list[Any], steps: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        teams = self.spec.teams
        for algorithm, team, team_batch in zip(self._algorithms, teams, batch, strict=True):
            prefix = f"{team.name}/" if len(teams) > 1 else ""
            metrics |= {prefix + k: v for k, v in algorithm.update(team_batch, steps).items()}
        self.version = max(algorithm.version for algorithm in self._algorithms)
        if self.config.self_play and steps >= self._snapshot_step + self.config.self_play_steps:
            self._store_snapshot(steps)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        states = [algorithm.state_dict() for algorithm in self._algorithms]
        weights = {k: copy_to_host(v) for k, v in self.actor.model.state_dict().items()}
        for index, state in enumerate(states):
            weights |= {f"0.{index}.{name}": tensor for name, tensor in state.pop("model").items()}
        pool_state = [self._snapshot_count, self._snapshot_step]
        return {"model": weights, "teams": states, "pool": pool_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.model.load_state_dict(state["model"])
        for index, algorithm in enumerate(self._algorithms):
            weights = get_team_weights(state["model"], index)
            algorithm.load_state_dict(state["teams"][index] | {"model": weights})
        self.version = max(algorithm.version for algorithm in self._algorithms)
        self._snapshot_count, self._snapshot_step = state["pool"]

    def _store_snapshot(self, steps: int) -> None:
        """Copy the current policies to the pool.

        Each slot is overwritten half as often as the previous one, so the snapshots' ages are
        spaced exponentially. The last of several slots stays untrained: trained policies all play
        alike, and against them alone a policy forgets how to act in all other states.
        """
        self._snapshot_count, self._snapshot_step = self._snapshot_count + 1, steps
        lowest_bit = self._snapshot_count & -self._snapshot_count
        slot = min(lowest_bit.bit_length(), max(1, self.config.self_play - 1))
        self.actor.model[slot].load_state_dict(self.actor.model[0].state_dict())


class AgentTrajectorySplitter:
    """Converts a multi-agent chunk to a single-agent chunk with one column per agent of a team.

    A column contains the timesteps at which its agent acted, padded with skipped steps. An action's
    outcome arrives with the agent's next turn. If that is after the end of the chunk, the action is
    pending, and becomes the first timestep of the agent's column in the next chunk.

    Args:
        fields: The fields of the team's actor.
        column_count: This rank's env count times the team's agent count.
    """

    def __init__(
        self, config: TopologyConfig, team_index: int, team: Team, fields: Schema, column_count: int
    ) -> None:
        self._team_index, self._agent_count = team_index, len(team.agents)
        self._staging = StagingBuffer(fields, config.rollout, column_count, config.device)
        self._pending_steps = allocate_empty_tensors(fields, column_count, config.device)
        self._is_pending = torch.zeros(column_count, dtype=torch.bool, device=config.device)
        self.nbytes = self._staging.nbytes

    def __call__(self, chunk: Chunk) -> Chunk:
        envs, agent_count = chunk.env_slice, self._agent_count
        agent_slice = slice(envs.start * agent_count, envs.stop * agent_count)
        batch = Batch(chunk.storage, chunk.row_indices)
        acted = batch[get_team_field(self._team_index, IS_TRAINABLE)].flatten(1)
        timesteps, columns = (torch.arange(size, device=acted.device) for size in acted.shape)
        local_indices = (agent_slice.start + columns) % len(self._is_pending)
        is_pending = self._is_pending[local_indices] & ~acted[0]  # a restarted env discards it
        has_step = torch.cat([acted[:1] | is_pending, acted[1:]])
        step_counts = has_step.sum(0)
        valid_mask = timesteps[:, None] < step_counts
        # Padding repeats the agent's latest observation, which the last timestep always contains.
        compacted_timesteps = (~has_step).byte().argsort(dim=0, stable=True)
        source_timesteps = torch.where(valid_mask, compacted_timesteps, timesteps[-1])
        rows = chunk.row_indices.repeat_interleave(agent_count, 1).gather(0, source_timesteps)
        team_chunk = self._staging.allocate_chunk(agent_slice, chunk.policy_version)
        views, last_timesteps = team_chunk.get_views(), (step_counts - 1).clamp(min=0)
        for name, view in views.items():
            source = chunk.storage[get_team_field(self._team_index, name)]
            view.copy_(source[rows, columns % agent_count])
            view[0, is_pending] = self._pending_steps[name][local_indices[is_pending]]
            self._pending_steps[name][local_indices] = view[last_timesteps, columns]
        views["done_flags"].masked_fill_(~valid_mask, TERMINATED | SKIPPED)
        self._is_pending[local_indices] = (step_counts > 0) & ~acted[-1]
        return team_chunk


def get_member_algorithm_class(config: RunConfig, spec: EnvSpec) -> type[Algorithm]:
    """Return the class that trains all of the env's agents, for one member of a population."""
    return MultiAgentAlgorithm if spec.teams else resolve_algorithm(config.algo)


def get_team_config(config: Config, team: Team) -> Config:
    """Count each agent of `team` as an env, and scale the minibatch to keep the update count."""
    agent_count = len(team.agents)
    return replace(config, envs=config.envs * agent_count, minibatch=config.minibatch * agent_count)


def get_team_weights(weights: dict[str, Any], team_index: int) -> dict[str, Any]:
    """Extract a team's current policy from the `weights` of a `MultiAgentActor`."""
    prefix = f"0.{team_index}."
    return {name.removeprefix(prefix): v for name, v in weights.items() if name.startswith(prefix)}


def _create_team_actors(config: Config, spec: EnvSpec) -> list[Actor]:
    make_actor = resolve_algorithm(config.algo).make_actor
    return [make_actor(get_team_config(config, team), team.spec) for team in spec.teams]


def _add_opponent_pool(config: Config, spec: EnvSpec, team_actors: list[Actor]) -> MultiAgentActor:
    """Combine the trainable `team_actors` with `config.self_play` sets of untrained actors."""
    pool = [_create_team_actors(config, spec) for _ in range(config.self_play)]
    policy_indices = assign_self_play_policies(spec, config.envs, len(pool)) if pool else None
    return MultiAgentActor(spec, [team_actors, *pool], policy_indices)
