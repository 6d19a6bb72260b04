"""One interface to PettingZoo's parallel and AEC (turn-based) APIs, and a view of its registry."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from asyncrl.errors import OptionError
from asyncrl.spec import encode_done_flags
from asyncrl.utils.arrays import copy_nested


class AgentObservation(NamedTuple):
    observation: Any  # may be None for a done agent
    info: dict


class MultiAgentStep(NamedTuple):
    """The result of a reset or a step. The mappings are keyed by agent."""

    active_agents: dict[Any, AgentObservation]  # those that act in the next step
    rewards: Mapping[Any, float]
    done_agents: dict[Any, tuple[int, AgentObservation]]  # done flags and final observation
    is_done: bool  # no agent remains


class ParallelEnvAdapter:
    """An agent is inactive for a step if it is not in `env.agents`, or has no observation."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None = None) -> MultiAgentStep:
        observations, infos = self._env.reset(seed=seed)
        return self._build_step(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Any, Any]) -> MultiAgentStep:
        return self._build_step(*self._env.step(actions))

    def _build_step(
        self, observations: dict, rewards: dict, terminated: dict, truncated: dict, infos: dict
    ) -> MultiAgentStep:
        def get_observation(agent: Any) -> AgentObservation:
            return AgentObservation(observations.get(agent), infos.get(agent, {}))

        done_agents = {}
        for agent, is_done in [*terminated.items(), *truncated.items()]:
            if is_done:
                done_flags = encode_done_flags(terminated.get(agent), truncated.get(agent))
                done_agents[agent] = done_flags, get_observation(agent)
        alive = [agent for agent in self._env.agents if agent not in done_agents]
        active = {a: get_observation(a) for a in alive if observations.get(a) is not None}
        return MultiAgentStep(active, rewards, done_agents, is_done=not alive)


class AECEnvAdapter:
    """Reports an agent's accumulated reward at its next turn, as `env.last` does."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None = None) -> MultiAgentStep:
        self._env.reset(seed=seed)
        return self.step({})

    def step(self, actions: dict[Any, Any]) -> MultiAgentStep:
        """Apply the active agent's action, if any, then step past the agents that are done."""
        env, rewards = self._env, {}
        for action in actions.values():
            env.step(action)
        done_agents: dict[Any, tuple[int, AgentObservation]] = {}
        while env.agents and (agent := env.agent_selection) not in done_agents:
            observation, reward, terminated, truncated, info = env.last()
            rewards[agent] = copy_nested(reward)
            if not (terminated or truncated):
                active_agents = {agent: AgentObservation(observation, info)}
                return MultiAgentStep(active_agents, rewards, done_agents, is_done=False)
            final_observation = None if terminated else copy_nested(observation)
            final = AgentObservation(final_observation, copy_nested(info))
            done_agents[agent] = encode_done_flags(terminated, truncated), final
            env.step(None)
        return MultiAgentStep({}, rewards, done_agents, is_done=True)


def is_multi_agent_env(env: Any) -> bool:
    return callable(getattr(env, "action_space", None))


def wrap_env(env: Any) -> ParallelEnvAdapter | AECEnvAdapter:
    return AECEnvAdapter(env) if hasattr(env, "agent_iter") else ParallelEnvAdapter(env)


def get_pettingzoo_registry() -> dict[str, Callable[..., Any]]:
    """Return the env factories by id. The parallel API is preferred, as it takes fewer steps."""
    if not find_spec("pettingzoo"):
        return {}
    import pettingzoo

    if find_spec("mpe2"):
        import mpe2  # noqa: F401 (importing registers its ids)

    entries = pettingzoo.aec_registry | pettingzoo.parallel_registry
    return {name: partial(_make_registered_env, entry) for name, entry in entries.items()}


def _make_registered_env(entry: Any, **kwargs: Any) -> Any:
    try:
        return entry.make(**kwargs)
    except ImportError as error:
        extra = f"pettingzoo[{entry.namespace}]"
        raise OptionError(f'cannot make {entry.id} ({error}); try pip install "{extra}"') from None
