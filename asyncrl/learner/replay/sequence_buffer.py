"""A replay buffer that samples sequences of steps, whose policy targets can be updated."""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.config import ReplayConfig
from asyncrl.learner.replay.buffer import ReplayBuffer
from asyncrl.spec import TRUNCATED, Arrays, EnvSpec, Field, Schema
from asyncrl.utils.numba_cache import njit_cached

_INSERTION_ID = "insertion_id"


class Sequences(NamedTuple):
    """N sequences of L = `unroll` + 1 steps, as NumPy arrays or tensors.

    A step in neither mask is unknown: it follows a truncation or an env's latest step. The other
    fields are defined only for valid steps, whose value target is as in `Transitions`.
    """

    first_observations: Arrays  # [N, ...]
    weights: Any  # [N] loss weights
    steps: Arrays  # [N, L, ...] actions, policy targets, and the actions' rewards
    valid_mask: Any  # [N, L]
    absorbing_mask: Any  # [N, L] the episode terminated before this step
    next_observations: Arrays  # [N * L, ...]
    returns: Any  # [N, L]
    discounts: Any  # [N, L]


class SequenceBuffer(ReplayBuffer):
    """A sequence is identified by its start row, and has that row's priority.

    Attributes:
        target_fields: The policy targets, which the actor records with each action.
        insertion_id: The number of chunks added. Each row stores it, so overwrites are detectable.
    """

    def __init__(
        self,
        config: ReplayConfig,
        spec: EnvSpec,
        env_count: int,
        targets: Schema,
        length: int,
        device: str,
    ) -> None:
        super().__init__(config, spec, env_count, targets, device)
        self._host_schema[_INSERTION_ID] = Field((), "int64")
        self.target_fields, self.sequence_length, self.insertion_id = targets, length, 0

    def add_steps(self, envs: np.ndarray, chunk: Arrays) -> np.ndarray:
        rows = super().add_steps(envs, chunk)
        self.insertion_id += 1
        self._host_arrays[_INSERTION_ID][rows] = self.insertion_id
        return rows

    def get_sequences(self, start_rows: np.ndarray) -> Sequences:
        rows, valid, absorbing = self._expand_sequences(start_rows)
        steps = self._storage.read(self._action_fields, rows)
        steps["reward"] = self._host_arrays["reward"].take(rows, 0)
        observations, returns, discounts = self._get_n_step_targets(rows.ravel())
        return Sequences(
            self.get_observations(start_rows), self._compute_weights(start_rows), steps, valid,
            absorbing, observations, returns.reshape(rows.shape), discounts.reshape(rows.shape),
        )  # fmt: skip

    def get_unique_rows(self, start_rows: np.ndarray) -> np.ndarray:
        """Return the rows of all valid steps of the sequences at [N] `start_rows`."""
        return np.unique(self._expand_sequences(start_rows)[0])

    def is_unchanged(self, rows: np.ndarray, insertion_id: int) -> np.ndarray:
        """Return whether each of `rows` still contains the step that it did at `insertion_id`."""
        is_older = self._host_arrays[_INSERTION_ID][rows] <= insertion_id
        return is_older & (self._priorities[rows] > 0)

    def update_targets(self, rows: np.ndarray, targets: Arrays, insertion_id: int) -> None:
        """Store the [N, ...] `targets` in those of the distinct [N] `rows` that are unchanged."""
        mask = self.is_unchanged(rows, insertion_id)
        for name in self.target_fields:
            self._storage.write(name, rows[mask], self._storage.select(targets[name], mask))

    def _expand_sequences(self, start_rows: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = self._host_arrays["done_flags"], self._host_arrays["next_index"]
        return _expand_sequences(start_rows, self._priorities, *arrays, self.sequence_length)


@njit_cached()
def _expand_sequences(
    start_rows: Any, priorities: Any, done_flags: Any, next_index: Any, length: int
) -> Any:
    """Return [N, length] rows, padded with the last valid one, and the masks of `Sequences`."""
    rows = np.empty((len(start_rows), length), np.int64)
    valid_mask, absorbing_mask = np.zeros(rows.shape, np.bool_), np.zeros(rows.shape, np.bool_)
    for i, row in enumerate(start_rows):
        for step in range(length):
            rows[i, step:], valid_mask[i, step] = row, True
            if done_flags[row] or not priorities[next_index[row]]:
                absorbing_mask[i, step + 1 :] = done_flags[row] not in (0, TRUNCATED)
                break
            row = next_index[row]
    return rows, valid_mask, absorbing_mask
