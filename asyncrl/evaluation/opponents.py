"""Evaluates a multi-agent run's policies against another run's, or against random actions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor, select_team
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.errors import OptionError
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.models.multi_policy import MultiAgentActor, RandomActor, get_side_mask
from asyncrl.protocols import Actor
from asyncrl.spec import EnvSpec

RANDOM_OPPONENT = "random"


@dataclass(frozen=True)
class Match:
    """In env i, the evaluated run controls side i modulo the side count; the opponent, the rest."""

    spec: EnvSpec
    opponent_checkpoints: list[Checkpoint] | None  # one per team; None selects random actions

    @classmethod
    def from_opponent(
        cls, opponent: str, checkpoint: Checkpoint, trust_code: bool = False
    ) -> Match:
        """Match `checkpoint` against `opponent`, which is `RANDOM_OPPONENT` or a run directory."""
        if len(checkpoint.spec.sides) < 2:
            raise OptionError("--opponent needs an env with at least two agents")
        if opponent == RANDOM_OPPONENT:
            return cls(checkpoint.spec, None)
        if not RunDirectory(opponent).contains_run:
            raise OptionError(
                f"--opponent must be {RANDOM_OPPONENT} or a run directory, not {opponent}"
            )
        other = load_checkpoint(opponent, "latest", trust_code=trust_code)
        if _get_team_signature(other) != _get_team_signature(checkpoint):
            raise OptionError(f"{opponent} was trained with different agents, teams or spaces")
        return cls(checkpoint.spec, [select_team(other, team.name) for team in other.spec.teams])

    def get_agent_mask(self, env_count: int) -> torch.Tensor:
        """Return an [env_count, agents] mask of the agents that the evaluated run controls."""
        return get_side_mask(self.spec, torch.arange(env_count))

    def create_actor(self, evaluated_actor: Any, env_count: int) -> Actor:
        """Combine the team policies of `evaluated_actor` with the opponent's."""
        device = next(evaluated_actor.model.parameters()).device.type
        if self.opponent_checkpoints:
            opponents = [restore_actor(team, device) for team in self.opponent_checkpoints]
        else:
            opponents = [RandomActor(team.spec) for team in self.spec.teams]
            for opponent in opponents:
                opponent.model.to(device)
        policy_indices = (~self.get_agent_mask(env_count)).long()
        return MultiAgentActor(self.spec, [evaluated_actor.policies[0], opponents], policy_indices)

    def compute_results(self, agent_returns: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
        """Compare the mean return of the evaluated run's agents with that of the opponent's.

        Args:
            agent_returns: [episodes, agents] returns.

        Returns:
            The evaluated run's [episodes] mean returns, and its counts of wins, draws and losses.
        """
        mask = self.get_agent_mask(len(agent_returns)).numpy()
        returns = agent_returns.mean(1, where=mask)
        signs = np.sign(returns - agent_returns.mean(1, where=~mask)).tolist()
        return returns, {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)}


def _get_team_signature(checkpoint: Checkpoint) -> list[Any]:
    teams = checkpoint.spec.teams
    return [(team.agents, select_team(checkpoint, team.name).spec) for team in teams]
