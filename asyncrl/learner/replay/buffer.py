"""A prioritized replay buffer of single steps with n-step returns.

Each env has a ring buffer of rows. A row contains an observation, its action, the action's outcome,
and the index of the next observation's row. Some rows have priority 0, because they are only next
observations: the final observation of a truncated episode, and an env's latest observation.

A row stores only the newest frame of a frame stack, and the preceding rows supply the others. At a
discontinuity, such as the start of an episode, rows are inserted for the older frames.

Observations and actions are in a `Storage`, which may be on a GPU. Everything that determines row
indices is in host memory: rewards, done flags, the next rows' indices, and priorities.
"""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.config import ReplayConfig
from asyncrl.learner.replay import frame_stacks, sum_tree
from asyncrl.learner.replay.storage import Storage, allocate_storage
from asyncrl.spec import (
    DONE,
    FINAL_PREFIX,
    SKIPPED,
    TRUNCATED,
    Arrays,
    EnvSpec,
    Field,
    Schema,
    allocate_arrays,
    get_row_bytes,
)
from asyncrl.utils.arrays import to_numpy
from asyncrl.utils.numba_cache import njit_cached

_PRIORITY_EPSILON = 1e-3  # keeps every step's probability positive
_ACTIVATION_BYTES_PER_INPUT_BYTE = 128  # approximately, for a ResNet's update in fp32


class Transitions(NamedTuple):
    """N steps, as NumPy arrays or tensors.

    A step's value target is `returns + discounts * value(next_observations)`.
    """

    steps: Arrays  # observations and actions
    next_observations: Arrays  # up to `n_step` steps later
    returns: Any
    discounts: Any
    weights: Any  # of the steps' losses


class ReplayBuffer:
    """One rank's shard of the replay buffer. Its memory is allocated by the first `add_steps`.

    Args:
        env_count: This rank's envs, each of which gets `replay_size / config.envs` rows.
        extras: Fields of the chunks to store with the actions.
        device: Where observations and actions are stored, if they fit.
    """

    _storage: Storage

    def __init__(
        self,
        config: ReplayConfig,
        spec: EnvSpec,
        env_count: int,
        extras: Schema | None = None,
        device: str = "cpu",
    ) -> None:
        self._config, self.spec, self._device = config, spec, device
        self._stack_name, self._stack_depth = frame_stacks.find_stacked_field(spec) or ("", 1)
        self._action_fields = spec.action_fields | (extras or {})
        self._host_schema = spec.step_fields | {"next_index": Field((), "int64")}
        self._storage_schema = {name: self._host_schema.pop(name) for name in spec.observations}
        self._storage_schema |= self._action_fields
        self._minibatch_bytes = config.minibatch * get_row_bytes(self._storage_schema)
        if self._stack_name:
            height, width, channel_count = spec.observations[self._stack_name].shape
            frame_shape = height * width, channel_count // self._stack_depth
            self._storage_schema[self._stack_name] = Field(frame_shape, "uint8")
        max_chunk_rows = 2 * (config.rollout + 1) * self._stack_depth
        self._ring_size = max(config.replay_size // config.envs, max_chunk_rows + self._stack_depth)
        self._capacity = env_count * self._ring_size
        self._latest_positions = np.zeros(env_count, np.int64)  # in each ring, without wrapping
        self._tree, self._max_priority = sum_tree.create_tree(1), 1.0
        self._host_arrays: Arrays = {}

    @property
    def nbytes(self) -> int:
        """The maximum use of host memory, which is when the storage is there too."""
        row_bytes = get_row_bytes(self._host_schema | self._storage_schema)
        return self._capacity * (row_bytes + sum_tree.MAX_BYTES_PER_LEAF)

    @property
    def is_empty(self) -> bool:
        return not self._tree[1]

    def add_steps(self, envs: np.ndarray, chunk: Arrays) -> np.ndarray:
        """Store the steps of a chunk, and return their [T, B] rows.

        Args:
            envs: [B] distinct local env indices.
            chunk: [T + 1, B, ...] NumPy arrays, or tensors on `device`.
        """
        if not self._host_arrays:
            self._allocate_memory()
        rewards, done_flags = to_numpy(chunk["reward"])[1:], to_numpy(chunk["done_flags"])
        storage, previous_positions = self._storage, self._latest_positions[envs]
        observations = {
            name: storage.convert(chunk[name]).reshape(-1, *leaf.shape)
            for name, leaf in self.spec.observations.items()
        }
        discontinuities = self._find_discontinuities(done_flags, observations)
        has_final = done_flags == TRUNCATED
        has_final[0] = False  # the previous chunk stored it
        row_counts = np.where(discontinuities, self._stack_depth, 1)
        row_counts[0] *= discontinuities[0]  # a continuation overwrites the env's latest row
        positions = previous_positions + np.cumsum(row_counts + self._stack_depth * has_final, 0)
        self._latest_positions[envs] = positions[-1]
        self._evict_rows(envs, previous_positions + 1, positions[-1] + self._stack_depth)

        rows = self._get_rows(envs, positions)
        final_rows = self._get_rows(envs, positions - row_counts)
        self._store_observations(rows.ravel(), observations, discontinuities.ravel())
        if has_final.any():
            finals = {k: storage.select(chunk[FINAL_PREFIX + k], has_final) for k in observations}
            self._store_observations(final_rows[has_final], finals, np.ones(has_final.sum(), bool))
        for name in self._action_fields:
            storage.write(name, rows[:-1], storage.convert(chunk[name])[:-1])
        clip = self._config.reward_clip
        outcomes = {
            "reward": rewards.clip(-clip, clip) if clip else rewards,
            "done_flags": done_flags[1:],
            "next_index": np.where(has_final, final_rows, rows)[1:],
        }
        for name, values in outcomes.items():
            self._host_arrays[name][rows[:-1]] = values
        valid_rows = rows[:-1][done_flags[1:] & SKIPPED == 0]
        sum_tree.set_leaves(self._tree, valid_rows, np.full(len(valid_rows), self._max_priority))
        return rows[:-1]

    def sample_indices(self, uniforms: np.ndarray) -> np.ndarray:
        """Map [minibatches, N] `uniforms` in [0, 1) to [minibatches * N] rows, by priority."""
        return np.concatenate([sum_tree.sample_leaves(self._tree, row) for row in uniforms])

    def get_transitions(self, rows: np.ndarray) -> Transitions:
        """Return the transitions at [N] `rows`, with their importance weights."""
        steps = self.get_observations(rows) | self._storage.read(self._action_fields, rows)
        return Transitions(steps, *self._get_n_step_targets(rows), self._compute_weights(rows))

    def get_observations(self, rows: np.ndarray) -> Arrays:
        """Return the observations at [N] `rows`, as the storage's type of array."""
        return {name: self._read_observation(name, rows) for name in self.spec.observations}

    def update_priorities(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of [N] `rows` from their [N] non-negative `errors`."""
        priorities = (errors.astype(np.float64) + _PRIORITY_EPSILON) ** self._config.priority
        sum_tree.set_leaves(self._tree, rows, priorities)
        self._max_priority = max(self._max_priority, priorities.max())

    @property
    def _priorities(self) -> np.ndarray:
        return self._tree[len(self._tree) // 2 :]

    def _allocate_memory(self) -> None:
        activation_bytes = _ACTIVATION_BYTES_PER_INPUT_BYTE * self._minibatch_bytes
        self._storage = allocate_storage(
            self._storage_schema, self._capacity, self._device, activation_bytes
        )
        self._host_arrays = allocate_arrays(self._host_schema, self._capacity)
        self._tree = sum_tree.create_tree(self._capacity)

    def _compute_weights(self, rows: np.ndarray) -> np.ndarray:
        """With an exponent of 1, the expected weighted loss is the mean loss of all steps."""
        ratios = sum_tree.get_mean_weight(self._tree) / self._priorities[rows]
        return (ratios**self._config.importance_exponent).astype(np.float32)

    def _get_n_step_targets(self, rows: np.ndarray) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """Return the `next_observations`, `returns` and `discounts` of `Transitions`."""
        next_rows, returns, discounts = self._compute_n_step_sums("reward", rows)
        return self.get_observations(next_rows), returns, discounts

    def _compute_n_step_sums(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the next rows, the discounted sums of the host field `name`, and the discounts."""
        arrays = [self._host_arrays[key] for key in (name, "done_flags", "next_index")]
        return _compute_n_step_returns(
            rows, self._priorities, *arrays, self._config.n_step, self._config.gamma
        )

    def _find_discontinuities(self, done_flags: np.ndarray, observations: Arrays) -> np.ndarray:
        """Return a [T + 1, B] mask of the observations that do not continue the previous one."""
        mask = done_flags & DONE > 0
        if name := self._stack_name:
            env_count, color_count = mask.shape[1], self._storage_schema[name].shape[1]
            stacks = observations[name].reshape(mask.size, -1, color_count * self._stack_depth)
            shifted = self._storage.is_shifted(stacks[:-env_count], stacks[env_count:], color_count)
            mask[1:] |= ~shifted.reshape(-1, env_count)
        return mask

    def _evict_rows(self, envs: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Zero the priority of the rows that will be overwritten or lose their older frames."""
        positions = np.minimum(starts + np.arange((stops - starts).max())[:, None], stops - 1)
        rows = self._get_rows(envs, positions).ravel()
        sum_tree.set_leaves(self._tree, rows, np.zeros(len(rows)))

    def _store_observations(self, rows: np.ndarray, arrays: Arrays, is_start: np.ndarray) -> None:
        """Where the [N] mask `is_start` is set, also store a stack's older frames."""
        for name, values in arrays.items():
            if name != self._stack_name:
                self._storage.write(name, rows, values)
                continue
            pixel_count, color_count = self._storage_schema[name].shape
            frames = values.reshape(-1, pixel_count, self._stack_depth, color_count).swapaxes(1, 2)
            self._storage.write(name, rows, frames[:, -1])
            if is_start.any():
                start_frames = self._storage.select(frames, is_start)
                self._storage.write(name, self._get_stack_rows(rows[is_start]), start_frames)

    def _read_observation(self, name: str, rows: np.ndarray) -> Any:
        if name != self._stack_name:
            return self._storage.read([name], rows)[name]
        stacks = self._storage.read_stacks(name, self._get_stack_rows(rows))
        return stacks.reshape(-1, *self.spec.observations[name].shape)

    def _get_stack_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the [N, stack depth] rows of the frames of the observations at [N] `rows`."""
        envs, positions = np.divmod(rows[:, None], self._ring_size)
        return self._get_rows(envs, positions + np.arange(1 - self._stack_depth, 1))

    def _get_rows(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return envs * self._ring_size + positions % self._ring_size


@njit_cached()
def _compute_n_step_returns(
    rows: Any, priorities: Any, rewards: Any, done_flags: Any, next_index: Any, n: int, gamma: float
) -> tuple[Any, Any, Any]:
    """Follow each row for `n` steps, or to the end of its episode or its env's latest row."""
    next_rows, returns = rows.copy(), np.zeros(len(rows), np.float32)
    discounts = np.ones(len(rows), np.float32)
    for i in range(len(rows)):
        for _ in range(n):
            flags = done_flags[next_rows[i]]
            returns[i] += discounts[i] * rewards[next_rows[i]]
            discounts[i] *= gamma if flags == 0 or flags == TRUNCATED else 0
            next_rows[i] = next_index[next_rows[i]]
            if flags or not priorities[next_rows[i]]:
                break
    return next_rows, returns, discounts
