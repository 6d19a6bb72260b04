"""Groups an env's agents into teams, which share a policy, and sides, which compete."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from asyncrl.config import Config, Options
from asyncrl.envs.multi_agent.pettingzoo_adapter import wrap_env
from asyncrl.envs.spaces import MASK_KEY, get_observation_leaves
from asyncrl.envs.spec_builder import build_env_spec, validate_space_sizes
from asyncrl.errors import OptionError
from asyncrl.spec import GLOBAL_STATE, EnvSpec, Leaf, Team


class MultiAgentOptions(NamedTuple):
    """The options that a multi-agent env's spec depends on."""

    teams: str = Config.teams
    critic: str = Config.critic

    @classmethod
    def from_options(cls, options: Options) -> MultiAgentOptions:
        return cls(**{name: options[name] for name in cls._fields if name in options})


def build_multi_agent_spec(
    name: str, env: Any, options: MultiAgentOptions
) -> tuple[EnvSpec, tuple[str, ...]]:
    """Reset `env`, and return its spec and the observation keys that its agents ignore."""
    if not getattr(env, "possible_agents", None):
        raise OptionError(f"{name} must list all of its agents in possible_agents")
    for agent in env.possible_agents:
        validate_space_sizes(env.observation_space(agent), env.action_space(agent))
    # A mask in one agent's `info` enables masks for all, including those that join later.
    infos = [info for _, info in wrap_env(env).reset(seed=0).active_agents.values()]
    has_mask = any(MASK_KEY in info for info in infos)
    state_leaves = _get_global_state_leaves(name, env) if options.critic == "central" else {}
    specs: dict[str, EnvSpec] = {}
    ignored_keys: dict[str, None] = {}  # an ordered set
    for agent in env.possible_agents:
        agent_spaces = env.observation_space(agent), env.action_space(agent)
        spec, agent_ignored_keys = build_env_spec(*agent_spaces, has_mask)
        specs[str(agent)] = replace(spec, observations=spec.observations | state_leaves)
        ignored_keys |= dict.fromkeys(agent_ignored_keys)
    groups = list(_group_by_prefix(list(specs)).values())
    sides = groups if len(groups) > 1 else [[agent] for agent in specs]
    return EnvSpec.from_teams(_build_teams(specs, options.teams), sides), tuple(ignored_keys)


def _build_teams(specs: dict[str, EnvSpec], grouping: str) -> list[Team]:
    """Group the agents by `grouping`, the value of `--teams`, then split each group by spec."""
    groupings = {"one": {"all": list(specs)}, "each": {agent: [agent] for agent in specs}}
    teams = []
    for name, agents in (groupings.get(grouping) or _group_by_prefix(list(specs))).items():
        subgroups: dict[str, list[str]] = defaultdict(list)  # by the first agent with their spec
        for agent in agents:
            subgroups[next(first for first in agents if specs[first] == specs[agent])].append(agent)
        if len(subgroups) > 1 and grouping == "one":
            first, second, *_ = subgroups
            raise OptionError(f"--teams one needs equal spaces, and {first} and {second} differ")
        teams += [
            Team(first if len(subgroups) > 1 else name, tuple(members), specs[first])
            for first, members in subgroups.items()
        ]
    return teams


def _group_by_prefix(agents: list[str]) -> dict[str, list[str]]:
    """Group `agents` by their names without a numeric suffix."""
    groups = defaultdict(list)
    for agent in agents:
        groups[re.sub(r"[_\- ]?\d+$", "", agent) or "all"].append(agent)
    return groups


def _get_global_state_leaves(name: str, env: Any) -> dict[str, Leaf]:
    try:
        state = env.state()
    except NotImplementedError, AttributeError:
        raise OptionError(f"--critic central needs state(), which {name} lacks") from None
    space = getattr(env, "state_space", None) or Box(-np.inf, np.inf, np.shape(state))
    return get_observation_leaves(space, root=GLOBAL_STATE)[0]
