"""A batch of multi-agent envs, stepped sequentially."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncrl.envs.adapters.gymnasium_env import copy_mask_info, get_leaf_values
from asyncrl.envs.info_stats import FINAL_INFO_PREFIX, INFO_PREFIX
from asyncrl.envs.multi_agent.pettingzoo_adapter import AgentObservation, MultiAgentStep, wrap_env
from asyncrl.envs.seeding import to_int31_seeds
from asyncrl.envs.spaces import MASK_KEY, select_leaf, to_env_actions, write_leaf
from asyncrl.envs.validation import CONVERSION_ERRORS, MASK_MISSING_AT_RESET, ValidatingAdapter
from asyncrl.errors import RunError
from asyncrl.spec import (
    ACTION_MASK,
    AGENT_REWARDS,
    AGENT_TRUNCATED,
    FINAL_PREFIX,
    IS_ACTIVE,
    SKIPPED,
    TERMINATED,
    TRUNCATED,
    Arrays,
    EnvSpec,
    get_team_field,
    is_global_state,
)
from asyncrl.utils.arrays import copy_nested

_TEAM_RETURN_PREFIX = "return/"  # of metric names
_NO_OBSERVATION = AgentObservation(None, {})


class MultiAgentVecEnv(ValidatingAdapter):
    """Has one row per env. `step` must be passed the same `out` as `reset`.

    `before_reset` is called at the end of each episode, before the env auto-resets.
    """

    def __init__(
        self,
        name: str,
        make_env: Callable[[], Any],
        spec: EnvSpec,
        env_count: int,
        before_reset: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(name, make_env, spec, env_count)
        self._adapters, self._before_reset = list(map(wrap_env, self._envs)), before_reset
        self._has_global_state = any(map(is_global_state, spec.teams[0].spec.observations))
        self._has_masks = any(ACTION_MASK in team.spec.observations for team in spec.teams)

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        spec, env_count = self.spec, len(self._envs)
        self._teams = [TeamBuffer(spec, i, out, self._make_error) for i in range(len(spec.teams))]
        agents = {str(agent): agent for agent in self._envs[0].possible_agents}
        self._columns = {agents[name]: column for column, name in enumerate(spec.agents)}
        self._locations = [  # by env and agent: the team's buffer, and the agent's index in it
            {
                agents[name]: (buffer, row * len(team.agents) + offset)
                for buffer, team in zip(self._teams, spec.teams, strict=True)
                for offset, name in enumerate(team.agents)
            }
            for row in range(env_count)
        ]
        self._returns = np.zeros((env_count, len(agents)))
        self._active_agents: list[list[Any]] = [[] for _ in range(env_count)]
        for row, seed in enumerate(to_int31_seeds(seeds)):
            self._request_actions(row, self._adapters[row].reset(seed))
        for team in self._teams:
            team.write_outputs()

    def step(self, actions: Arrays, out: Arrays) -> None:
        self._step_count += 1
        team_actions = {team: team.get_env_actions(actions) for team in self._teams}
        rewards, done_rows = np.zeros_like(self._returns), []
        for row, adapter in enumerate(self._adapters):
            env_actions = {}
            for agent in self._active_agents[row]:
                team, index = self._locations[row][agent]
                env_actions[agent] = team_actions[team][index]
            result = adapter.step(env_actions)
            self._record_outcomes(row, result, rewards[row])
            if result.is_done:
                done_rows.append(row)
                for team in self._teams:
                    team.end_episode(row)
                self._before_reset()
                result = adapter.reset()
            self._request_actions(row, result)
        out[AGENT_REWARDS][:], out["reward"][:], out["done_flags"][:] = rewards, rewards.mean(1), 0
        out["done_flags"][done_rows] = TERMINATED
        for team in self._teams:
            team.write_outputs()
        if len(self._teams) > 1:
            self._aggregate_team_returns(rewards, done_rows)
        self._info_aggregator.end_step()

    def _record_outcomes(self, row: int, result: MultiAgentStep, rewards: np.ndarray) -> None:
        """Pass rewards and done flags to the teams, and fill the env's [agents] `rewards`."""
        for agent, env_reward in result.rewards.items():
            team, index = self._locate_agent(row, agent)
            rewards[self._columns[agent]] = reward = self._validate_reward(agent, env_reward)
            team.add_reward(index, reward)
        done_agents = result.done_agents
        if result.is_done:  # so are the agents that the env did not flag
            is_truncated = {done_flags for done_flags, _ in done_agents.values()} == {TRUNCATED}
            default = TRUNCATED if is_truncated else TERMINATED, _NO_OBSERVATION
            done_agents = dict.fromkeys(self._columns, default) | done_agents
        for agent, (done_flags, final) in done_agents.items():
            team, index = self._locate_agent(row, agent)
            team.mark_done(index, done_flags, final, partial(self._get_global_state, row))
            if final.info:
                self._info_aggregator.add_infos(FINAL_INFO_PREFIX, [final.info])

    def _request_actions(self, row: int, result: MultiAgentStep) -> None:
        self._context.send_heartbeat()
        self._active_agents[row] = list(result.active_agents)
        # The outputs are written after all envs have stepped, and envs may share a buffer.
        global_state = self._get_global_state(row)
        for agent, observation in result.active_agents.items():
            team, index = self._locate_agent(row, agent)
            copies = copy_nested(observation.observation), copy_mask_info(observation.info)
            team.request_action(index, AgentObservation(*copies), global_state)
            if observation.info:
                if not self._has_masks and MASK_KEY in observation.info:
                    raise self._make_error(f"{agent}'s {MASK_KEY}", MASK_MISSING_AT_RESET)
                self._info_aggregator.add_infos(INFO_PREFIX, [observation.info])

    def _locate_agent(self, row: int, agent: Any) -> tuple[TeamBuffer, int]:
        if agent not in self._columns:
            raise self._make_error(f"the agent {agent!r}", "is not in possible_agents")
        return self._locations[row][agent]

    def _get_global_state(self, row: int) -> Any:
        return copy_nested(self._envs[row].state()) if self._has_global_state else None

    def _validate_reward(self, agent: Any, reward: Any) -> float:
        try:
            value = float(reward.item() if hasattr(reward, "item") else reward)
            if not math.isfinite(value):
                raise ValueError("is NaN or infinite")
        except CONVERSION_ERRORS as error:
            raise self._make_error(f"{agent}'s reward", error) from None
        return value

    def _aggregate_team_returns(self, rewards: np.ndarray, done_rows: list[int]) -> None:
        self._returns += rewards
        team_returns = [self.spec.compute_team_means(self._returns[row]) for row in done_rows]
        self._info_aggregator.add_infos(_TEAM_RETURN_PREFIX, team_returns)
        self._returns[done_rows] = 0


class TeamBuffer:
    """One team's fields of `out`, at the agent index `env row * team size + offset in the team`.

    An agent's reward, done flags and final observation are pending until it is next active.
    """

    def __init__(
        self, spec: EnvSpec, team_index: int, out: Arrays, make_error: Callable[..., RunError]
    ) -> None:
        team, self._team_index = spec.teams[team_index], team_index
        self._name, self._spec, self._team_size = team.name, team.spec, len(team.agents)
        self._env_done_flags, self._make_error = out["done_flags"], make_error
        self._out = {name: self._get_view(out, name) for name in [*team.spec.fields, IS_ACTIVE]}
        agent_count = len(self._out[IS_ACTIVE])
        self._pending_rewards = np.zeros(agent_count)
        # No action precedes the first observation.
        self._pending_flags = np.full(agent_count, TERMINATED | SKIPPED, np.uint8)
        self._is_alive = [False] * agent_count  # it has acted, and is not done
        self._has_acted = [False] * agent_count  # since its env was reset
        self._requests: list[tuple[int, AgentObservation, Any]] = []
        self._active_indices: list[int] = []
        for name, leaf in team.spec.observations.items():
            if leaf.kind == "categories":  # models also receive the rows of inactive agents
                lowest = np.reshape(leaf.low, leaf.shape)
                self._out[name][:] = self._out[FINAL_PREFIX + name][:] = lowest

    def get_env_actions(self, actions: Arrays) -> dict[int, Any]:
        """Convert the policy's `actions` to an env action for each active agent index."""
        if not (indices := self._active_indices):
            return {}
        rows = {name: self._get_view(actions, name)[indices] for name in self._spec.actions}
        return dict(zip(indices, to_env_actions(self._spec.actions, rows), strict=True))

    def add_reward(self, index: int, reward: float) -> None:
        if self._has_acted[index]:
            self._pending_rewards[index] += reward

    def end_episode(self, row: int) -> None:
        start = row * self._team_size
        self._has_acted[start : start + self._team_size] = [False] * self._team_size

    def mark_done(
        self, index: int, done_flags: int, final: AgentObservation, get_global_state: Callable
    ) -> None:
        """End an agent's episode. If it is truncated, write its `final` observation."""
        if not self._is_alive[index]:
            return
        self._is_alive[index], self._pending_flags[index] = False, done_flags
        if done_flags != TRUNCATED:
            return
        if final.observation is not None:
            self._write_observations(FINAL_PREFIX, [index], [final], [get_global_state()])
            return
        for name in self._spec.observations:  # the previous observation is the best approximation
            self._out[FINAL_PREFIX + name][index] = self._out[name][index]

    def request_action(self, index: int, observation: AgentObservation, global_state: Any) -> None:
        self._is_alive[index] = self._has_acted[index] = True
        self._requests.append((index, observation, global_state))

    def write_outputs(self) -> None:
        """Write the active agents' observations, and the outcomes of their previous actions."""
        out, requests, self._requests = self._out, self._requests, []
        out[IS_ACTIVE][:], self._active_indices = False, []
        if not requests:
            return
        self._active_indices, observations, global_states = map(list, zip(*requests, strict=True))
        indices = np.array(self._active_indices)
        self._write_observations("", indices, observations, global_states)
        out[IS_ACTIVE][indices], out["reward"][indices] = True, self._pending_rewards[indices]
        out["done_flags"][indices] = done_flags = self._pending_flags[indices]
        self._env_done_flags[indices[done_flags == TRUNCATED] // self._team_size] |= AGENT_TRUNCATED
        self._pending_rewards[indices], self._pending_flags[indices] = 0, 0

    def _write_observations(
        self, prefix: str, indices: Any, inputs: list[AgentObservation], global_states: list[Any]
    ) -> None:
        observations, infos = zip(*inputs, strict=True)
        for name, leaf in self._spec.observations.items():
            rows = np.empty((len(indices), *leaf.shape), leaf.dtype)
            try:
                if is_global_state(name):
                    write_leaf(leaf, select_leaf(leaf, global_states), rows)
                else:
                    write_leaf(leaf, get_leaf_values(self._spec, name, observations, infos), rows)
            except CONVERSION_ERRORS as error:
                field = "state()" if is_global_state(name) else name
                raise self._make_error(f"team {self._name}'s {field}", error) from None
            self._out[prefix + name][indices] = rows

    def _get_view(self, arrays: Arrays, name: str) -> np.ndarray:
        """Return the team's field `name`, with its env and agent axes merged."""
        array = arrays[get_team_field(self._team_index, name)]
        return array.reshape(-1, *array.shape[2:])
