"""The inference API: runs a trained policy on a single env, outside the trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor, select_member, select_team
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.artifacts.trust import require_trusted_network
from asyncrl.envs.adapters.gymnasium_env import get_leaf_values
from asyncrl.envs.atari.state import WIDTH
from asyncrl.envs.spaces import MASK_KEY, to_env_actions, write_leaf
from asyncrl.envs.wrappers.normalization import WrapperStatistics, has_observation_statistics
from asyncrl.errors import make_unknown_name_error
from asyncrl.evaluation.atari_actor import AtariActor, get_action_repeat
from asyncrl.protocols import Actor
from asyncrl.spec import ACTION_MASK, TERMINATED, allocate_arrays
from asyncrl.utils.tensors import as_tensors
from asyncrl.utils.torch_setup import preserve_torch_state


@preserve_torch_state()
def load(
    run_dir: str | Path,
    checkpoint: str = "latest",
    *,
    member: int | None = None,
    frameskip: int | None = None,
    trust_code: bool = False,
) -> Any:
    """Load a run's policy on the CPU, as an `Agent` or, for a multi-agent env, an `AgentGroup`.

    Args:
        run_dir: The run directory.
        checkpoint: `latest` or `best`.
        member: Index of a population member. By default, the best one.
        frameskip: That of the Atari env whose screens `act` receives. By default, the run's env's.
        trust_code: Import the algorithm, encoder and core that the run names, whoever trained it.
    """
    loaded = load_checkpoint(run_dir, checkpoint, member, trust_code)
    get_action_repeat(loaded, frameskip)  # validates it for every kind of env
    return AgentGroup(loaded) if loaded.spec.teams else Agent(loaded, frameskip=frameskip)


def load_checkpoint(
    run_directory: str | Path, name: str, member: int | None = None, trust_code: bool = False
) -> Checkpoint:
    """Load the `latest` or `best` checkpoint, reduced to one population member."""
    if name not in ("latest", "best"):
        raise make_unknown_name_error("checkpoint", name, ["latest", "best"])
    checkpoint = RunDirectory(run_directory).load(name)
    if not trust_code:
        require_trusted_network(checkpoint, run_directory)
    return select_member(checkpoint, member)


class Agent:
    """Maps an unbatched Gymnasium env's observations to actions, and keeps the recurrent state."""

    def __init__(
        self, checkpoint: Checkpoint, actor: Actor | None = None, frameskip: int | None = None
    ) -> None:
        self._checkpoint, self._spec = checkpoint, checkpoint.spec
        self._actor = actor or restore_actor(checkpoint)
        self._action_repeat = get_action_repeat(checkpoint, frameskip)
        self._atari_actors: dict[tuple[int, ...] | None, AtariActor] = {}  # by screen shape
        self._needs_reward = checkpoint.config.previous_reward
        self._needs_wrappers = has_observation_statistics(checkpoint.env_statistics)
        self._arrays = allocate_arrays(self._spec.step_fields, 1)
        self._step = as_tensors(self._arrays)
        self.reset()

    def restore_wrappers(self, env: Any) -> None:
        """Load the run's statistics into the normalizing wrappers of `env`, and freeze them."""
        WrapperStatistics([env]).freeze(self._checkpoint.env_statistics)
        self._needs_wrappers = False

    def reset(self) -> None:
        """Start a new episode: the next `act` clears the recurrent state."""
        self._arrays["done_flags"][:] = TERMINATED

    @torch.inference_mode()
    def act(
        self,
        observation: Any,
        *,
        reward: float | None = None,
        info: dict[str, Any] | None = None,
        action_masks: Any = None,
        greedy: bool = False,
    ) -> Any:
        """Return a member of the env's action space.

        Args:
            observation: As the env returns it, without a batch dimension.
            reward: The previous step's reward. Required if the run set `previous_reward`.
            info: The env's `info`. Required if it contains the action mask.
            action_masks: The result of the env's `action_masks()`. Required if it has that method.
            greedy: Select the most probable action instead of sampling one.
        """
        if action_masks is not None:
            info = (info or {}) | {MASK_KEY: action_masks}
        self._validate_inputs(reward, info)
        actor: Actor | AtariActor = self._actor
        screen_shape = None
        if self._spec.atari:
            is_screen = np.shape(observation)[1:] in ((WIDTH,), (WIDTH, 3))
            screen_shape = np.shape(observation) if is_screen else None
            actor = self._get_atari_actor(screen_shape)
        if self._arrays["done_flags"].any():
            self._step["state"] = torch.zeros(1, actor.state_size, dtype=torch.float32)
        if not screen_shape:
            self._write_observation(observation, info or {})
        self._arrays["reward"][:] = reward or 0
        screens = {"obs": torch.from_numpy(np.array([observation]))} if screen_shape else {}
        records, self._step["state"] = actor.act(self._step | screens, greedy)
        self._arrays["done_flags"][:] = 0
        actions = {name: records[name].numpy() for name in self._spec.actions}
        return to_env_actions(self._spec.actions, actions)[0]

    def _validate_inputs(self, reward: float | None, info: dict[str, Any] | None) -> None:
        if self._needs_wrappers:
            raise ValueError(
                "this agent was trained behind NormalizeObservation: "
                "call agent.restore_wrappers(env) before env.reset()"
            )
        if self._spec.has_mask_method and MASK_KEY not in (info or {}):
            raise ValueError(
                "this agent needs the env's action mask: "
                "pass action_masks=env.get_wrapper_attr('action_masks')()"
            )
        mask_leaf = self._spec.observations.get(ACTION_MASK)
        if info is None and mask_leaf and not mask_leaf.path:
            raise ValueError("this agent needs the env's action mask: pass info=info")
        if reward is None and self._needs_reward and not self._arrays["done_flags"].any():
            raise ValueError("this agent was trained with previous_reward: pass reward=reward")

    def _write_observation(self, observation: Any, info: dict[str, Any]) -> None:
        for name, leaf in self._spec.observations.items():
            try:
                values = get_leaf_values(self._spec, name, [observation], [info])
                write_leaf(leaf, values, self._arrays[name])
            except ValueError as error:
                raise ValueError(f"{name} {error}") from None

    def _get_atari_actor(self, screen_shape: tuple[int, ...] | None) -> AtariActor:
        if screen_shape not in self._atari_actors:
            self._atari_actors[screen_shape] = AtariActor(
                self._checkpoint, self._actor, screen_shape, self._action_repeat
            )
        return self._atari_actors[screen_shape]


class AgentGroup:
    """The agents of a PettingZoo env, each with a separate recurrent state."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._agents: dict[str, Agent] = {}
        for team in checkpoint.spec.teams:
            team_checkpoint = select_team(checkpoint, team.name)
            actor = restore_actor(team_checkpoint)
            self._agents |= {name: Agent(team_checkpoint, actor) for name in team.agents}

    def __getitem__(self, name: Any) -> Agent:
        """Return the agent `name`, as a turn-based (AEC) env needs."""
        if str(name) not in self._agents:
            raise make_unknown_name_error("agent", str(name), self._agents)
        return self._agents[str(name)]

    def reset(self) -> None:
        for agent in self._agents.values():
            agent.reset()

    def act(
        self,
        observations: Mapping[Any, Any],
        *,
        reward: Mapping[Any, float] | None = None,
        info: Mapping[Any, dict[str, Any]] | None = None,
        greedy: bool = False,
    ) -> dict[Any, Any]:
        """Call `Agent.act` for each agent in `observations`, with a parallel env's dicts."""
        rewards, infos = reward or {}, info or {}
        return {
            name: self[name].act(obs, reward=rewards.get(name), info=infos.get(name), greedy=greedy)
            for name, obs in observations.items()
            if obs is not None
        }
