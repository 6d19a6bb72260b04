"""A custom env with a nested observation, an action mask and a metric in `info`.

Run this file, or from its directory: python -m asyncrl.train --env own_env:Fetch
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Fetch(gymnasium.Env):
    """The agent must reach a target cell. Moves that would leave the grid are masked."""

    def __init__(self, size: int = 7) -> None:
        self.size = size
        position = spaces.Box(0, size - 1, (2,), np.int64)
        self.observation_space = spaces.Dict(agent=position, target=position)
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.agent, self.target = self.np_random.integers(self.size, size=(2, 2))
        self.step_count = 0
        return self.get_observation()

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.agent, self.step_count = self.agent + MOVES[action], self.step_count + 1
        success = bool((self.agent == self.target).all())
        observation, info = self.get_observation()
        truncated = self.step_count == 20
        return observation, float(success), success, truncated, info | {"success": success}

    def get_observation(self) -> tuple[dict, dict]:
        next_positions = self.agent + MOVES
        mask = ((next_positions >= 0) & (next_positions < self.size)).all(1)
        return {"agent": self.agent, "target": self.target}, {"action_mask": mask}


def is_solved(record: dict[str, Any]) -> bool:
    """Receives each metrics record. Returning True stops the run."""
    return record.get("final_info/success", 0) > 0.9


if __name__ == "__main__":
    run = asyncrl.fit(Fetch, env_kwargs={"size": 5}, callback=is_solved, steps=2_000_000)
    print(f"Stopped by the {run.stopped_by} after {run.steps:,} steps")
