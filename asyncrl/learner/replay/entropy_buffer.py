"""A replay buffer that also computes the entropy terms of n-step soft returns."""

import numpy as np

from asyncrl.config import ReplayConfig
from asyncrl.learner.replay.buffer import ReplayBuffer, Transitions
from asyncrl.spec import Arrays, EnvSpec, Field
from asyncrl.utils.arrays import to_numpy


class EntropyBuffer(ReplayBuffer):
    """Stores an estimate of the policy's entropy at each step: at first, the chunk's `-log_prob`.

    A transition's `steps["entropy_return"]` is the discounted sum of the estimates at its
    intermediate steps, which exclude both its first step and its `next_observations`.
    """

    def __init__(self, config: ReplayConfig, spec: EnvSpec, env_count: int, device: str) -> None:
        super().__init__(config, spec, env_count, device=device)
        self._host_schema["entropy"] = Field((), "float32")

    def add_steps(self, envs: np.ndarray, chunk: Arrays) -> np.ndarray:
        rows = super().add_steps(envs, chunk)
        self.update_entropies(rows, -to_numpy(chunk["log_prob"])[:-1])
        return rows

    def get_transitions(self, rows: np.ndarray) -> Transitions:
        transitions = super().get_transitions(rows)
        _, sums, _ = self._compute_n_step_sums("entropy", rows)
        transitions.steps["entropy_return"] = sums - self._host_arrays["entropy"][rows]
        return transitions

    def update_entropies(self, rows: np.ndarray, entropies: np.ndarray) -> None:
        self._host_arrays["entropy"][rows] = entropies
