"""Actors that route the rows of a batch to several policies, and a random opponent."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.models.distributions import ActionDistribution
from asyncrl.protocols import Actor
from asyncrl.spec import (
    AGENT_REWARDS,
    AGENT_STEP_COUNT,
    FINAL_PREFIX,
    IS_ACTIVE,
    Arrays,
    EnvSpec,
    Field,
    get_team_field,
)
from asyncrl.utils.tensors import allocate_tensors

IS_TRAINABLE = "is_trainable"  # a team's field: the agent acted, with the policy being trained
_NEXT_STATE = "next_state"

type TeamActors = Sequence[Actor]
"""One actor per team."""


class MultiAgentActor(Actor):
    """Routes each active agent to its policy. An inactive agent's recurrent state is unchanged.

    Args:
        spec: A multi-agent spec.
        policies: The first is being trained, and the others are opponents.
        policy_indices: [envs, agents] indices into `policies`. With None, all are 0.
    """

    model: nn.ModuleList

    def __init__(
        self, spec: EnvSpec, policies: Sequence[TeamActors], policy_indices: Tensor | None
    ) -> None:
        self._spec, self.policies = spec, policies
        self.model = nn.ModuleList(nn.ModuleList(a.model for a in actors) for actors in policies)
        if policy_indices is not None:
            policy_indices = policy_indices.to(next(self.model.parameters()).device)
        self._policy_indices = policy_indices
        self._team_sizes = [len(team.agents) for team in spec.teams]
        self._state_sizes = [  # per team: its agents times the largest state of its policies
            len(team.agents) * max(actors[index].state_size for actors in policies)
            for index, team in enumerate(spec.teams)
        ]
        self.state_size = sum(self._state_sizes)
        self.waits_for_device = policies[0][0].waits_for_device
        self.fields = {name: spec.step_fields[name] for name in ("reward", "done_flags")}
        self.fields |= {"env": Field((), "int64"), AGENT_STEP_COUNT: Field((), "int32")}
        for index, (actor, team_size) in enumerate(zip(policies[0], self._team_sizes, strict=True)):
            for name, (shape, dtype) in (actor.fields | {IS_TRAINABLE: Field((), "bool")}).items():
                self.fields[get_team_field(index, name)] = Field((team_size, *shape), dtype)

    def on_weights_updated(self) -> None:
        for actors in self.policies:
            for actor in actors:
                actor.on_weights_updated()

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        policy_indices, env_count = self._get_policy_indices(step), len(step["done_flags"])
        records: Arrays = {}
        states, trainable_masks = [], []
        for index, team_policies in enumerate(policy_indices.split(self._team_sizes, 1)):
            is_active = step[get_team_field(index, IS_ACTIVE)]
            active_policies = torch.where(is_active, team_policies, -1).flatten()
            results = self._act_team(step, index, active_policies, greedy)
            states.append(results.pop(_NEXT_STATE).reshape(env_count, self._state_sizes[index]))
            trainable_masks.append(is_active & (team_policies == 0))
            records |= self._unflatten_agents(results, index)
            records[get_team_field(index, IS_TRAINABLE)] = trainable_masks[-1]
        records[AGENT_STEP_COUNT] = torch.cat(trainable_masks, 1).sum(1, dtype=torch.int32)
        if self._policy_indices is not None:  # the reported return excludes the opponents
            is_trained = policy_indices == 0
            records["reward"] = (step[AGENT_REWARDS] * is_trained).sum(1) / is_trained.sum(1)
        return records, torch.cat(states, 1)

    def evaluate_final_observation(self, step: Arrays) -> Arrays:
        records: Arrays = {}
        for index, actor in enumerate(self.policies[0]):
            rows = self._flatten_agents(step, index)
            rows["done_flags"] = torch.zeros_like(rows["done_flags"])
            records |= self._unflatten_agents(actor.evaluate_final_observation(rows), index)
        return records

    def _act_team(self, step: Arrays, index: int, active_policies: Tensor, greedy: bool) -> Arrays:
        """Return the recorded fields and the next state of each agent of team `index`.

        `active_policies` contains their [N * agents] policy indices, and -1 for inactive agents.
        """
        rows = self._flatten_agents(step, index)
        fields = self.policies[0][index].fields | self._spec.teams[index].spec.action_fields
        fields = {k: field for k, field in fields.items() if not k.startswith(FINAL_PREFIX)}
        results = {_NEXT_STATE: rows["state"]} | {k: rows[k] for k in fields if k in rows}
        output_fields = {k: field for k, field in fields.items() if k not in rows}
        results |= allocate_tensors(output_fields, len(active_policies), active_policies.device)
        for policy_index, actors in enumerate(self.policies):
            _act_masked(actors[index], rows, active_policies == policy_index, greedy, results)
        return results

    def _get_policy_indices(self, step: Arrays) -> Tensor:
        if self._policy_indices is None:
            return torch.zeros_like(step[AGENT_REWARDS], dtype=torch.int64)
        if "env" in step:
            return self._policy_indices[step["env"]]
        return self._policy_indices[: len(step["done_flags"])]

    def _flatten_agents(self, step: Arrays, index: int) -> Arrays:
        """Return the fields of team `index` as a single-agent step with N * agents rows."""
        team_size, names = self._team_sizes[index], self._spec.teams[index].spec.step_fields
        rows = {name: step[get_team_field(index, name)].flatten(0, 1) for name in names}
        states = step["state"].split(self._state_sizes, 1)[index]
        rows["state"] = states.reshape(len(rows["done_flags"]), states.shape[1] // team_size)
        if "env" in step:
            agent_indices = torch.arange(team_size, device=states.device)
            rows["env"] = (step["env"][:, None] * team_size + agent_indices).flatten()
        return rows

    def _unflatten_agents(self, rows: Arrays, index: int) -> Arrays:
        """Return [N * agents, ...] `rows` as the [N, agents, ...] fields of team `index`."""
        team_size = self._team_sizes[index]
        return {
            get_team_field(index, name): values.unflatten(0, (len(values) // team_size, team_size))
            for name, values in rows.items()
        }


class PopulationActor(Actor):
    """Routes env i to member i % P, where P is the number of `members`.

    A batch must consist of complete blocks of P consecutive envs, as every env group does.
    """

    def __init__(self, members: Sequence[Actor]) -> None:
        self._members = members
        self.model = nn.ModuleList(member.model for member in members)
        self.state_size, self.fields = members[0].state_size, members[0].fields
        self.waits_for_device = members[0].waits_for_device

    def on_weights_updated(self) -> None:
        for member in self._members:
            member.on_weights_updated()

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        results = [member.act(rows, greedy) for member, rows in self._split_by_member(step)]
        records, states = zip(*results, strict=True)
        return _interleave_fields(records), _interleave_rows(states)

    def evaluate_final_observation(self, step: Arrays) -> Arrays:
        records = [m.evaluate_final_observation(rows) for m, rows in self._split_by_member(step)]
        return _interleave_fields(records)

    def _split_by_member(self, step: Arrays) -> Iterator[tuple[Actor, Arrays]]:
        stride = len(self._members)
        if "env" in step:
            step = step | {"env": step["env"] // stride}
        for index, member in enumerate(self._members):
            yield member, {name: rows[index::stride].contiguous() for name, rows in step.items()}


class RandomActor(Actor):
    """Samples uniformly from the unmasked discrete actions, and within continuous bounds."""

    model: ActionDistribution

    def __init__(self, spec: EnvSpec) -> None:
        self.model, self.fields = ActionDistribution(spec), spec.action_fields

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        logits = step["state"].new_zeros(len(step["state"]), self.model.size)
        actions, _ = self.model.sample(logits, step, greedy=False)
        for values in actions.values():
            if values.is_floating_point():
                values.copy_(torch.rand_like(values) * 2 - 1)
        return actions, step["state"]


def get_side_mask(spec: EnvSpec, side_indices: Tensor) -> Tensor:
    """Return the [N, agents] masks of the sides at the [N] `side_indices`, which wrap around."""
    masks = torch.tensor([[agent in side for agent in spec.agents] for side in spec.sides])
    return masks[side_indices % len(masks)]


def assign_self_play_policies(spec: EnvSpec, env_count: int, pool_size: int) -> Tensor:
    """Return `MultiAgentActor`'s [envs, agents] policy indices for a pool of past versions.

    In even envs, the trained policy controls all agents. In odd envs it controls one side, and a
    past version controls the others.
    """
    env_indices = torch.arange(env_count)
    pair_indices, side_count = env_indices // 2, len(spec.sides)
    opponents = 1 + (pair_indices // side_count + pair_indices % side_count) % pool_size
    return (opponents * (env_indices % 2))[:, None] * ~get_side_mask(spec, pair_indices)


def _act_masked(actor: Actor, rows: Arrays, mask: Tensor, greedy: bool, results: Arrays) -> None:
    """Update `results` with the outputs of `actor` for the `rows` where `mask` is set.

    On the CPU only those rows are computed. A CUDA graph needs static shapes, so it computes all.
    """
    indices = mask.nonzero()[:, 0] if mask.is_cpu else None
    if indices is not None and not len(indices):
        return
    is_subset = indices is not None and len(indices) < len(mask)
    step = {name: values[indices] for name, values in rows.items()} if is_subset else rows
    records, state = actor.act(step | {"state": step["state"][:, : actor.state_size]}, greedy)
    records = records | {_NEXT_STATE: F.pad(state, (0, rows["state"].shape[1] - actor.state_size))}
    for name in records.keys() & results.keys():
        old, new = results[name], records[name].to(results[name].dtype)
        if indices is None:
            results[name] = torch.where(mask.view(-1, *[1] * (old.dim() - 1)), new, old)
        else:
            results[name] = old.index_copy(0, indices, new) if is_subset else new


def _interleave_fields(records: Sequence[Arrays]) -> Arrays:
    return {name: _interleave_rows([record[name] for record in records]) for name in records[0]}


def _interleave_rows(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors), 1).flatten(0, 1)
