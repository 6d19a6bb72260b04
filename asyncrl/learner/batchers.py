"""Batchers, which implement `Feed`: they turn the sampler's chunks into an algorithm's batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.protocols import Chunk, Feed
from asyncrl.spec import DONE, FINAL_PREFIX, SKIPPED, TERMINATED, Arrays, Schema, get_row_bytes
from asyncrl.utils.tensors import allocate_empty_tensors


@dataclass(frozen=True)
class Batch:
    """A selection of rows of a trajectory buffer. A field is copied only when it is accessed."""

    storage: Arrays
    row_indices: Tensor  # usually [T + 1, B]

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> Batch:
        """Concatenate `chunks` of one trajectory buffer along the env axis."""
        return cls(chunks[0].storage, torch.cat([chunk.row_indices for chunk in chunks], 1))

    @property
    def outcomes(self) -> Batch:
        """Timesteps 1 to T: the rewards, done flags and `final_` fields of the T actions."""
        return Batch(self.storage, self.row_indices[1:])

    def __getitem__(self, name: str) -> Tensor:
        """Return a copy of the field `name`, as [*row_indices.shape, ...]."""
        rows = self.storage[name].index_select(0, self.row_indices.flatten())
        return rows.view(*self.row_indices.shape, *rows.shape[1:])

    def gather(self, names: Iterable[str]) -> Arrays:
        """Return copies of the fields `names`, each as [row_indices.numel(), ...]."""
        rows = self.row_indices.flatten()
        return {name: self.storage[name].index_select(0, rows) for name in names}


class FifoBatcher:
    """Returns each chunk once, in arrival order, in [T + 1, envs] batches."""

    nbytes = 0

    def __init__(self, env_count: int) -> None:
        self._env_count = env_count
        self._chunks: list[Chunk] = []

    def needs_chunk(self) -> bool:
        return sum(chunk.row_indices.shape[1] for chunk in self._chunks) < self._env_count

    def add_chunk(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)

    def get_batch(self) -> Batch:
        return Batch.from_chunks(self._chunks)

    def release_batch(self) -> None:
        for chunk in self._chunks:
            chunk.release()
        self._chunks.clear()

    def get_local_env_indices(self, chunk: Chunk) -> np.ndarray:
        """Map the global env indices of `chunk` to [B] distinct indices in this rank's shard."""
        return np.arange(chunk.env_slice.start, chunk.env_slice.stop) % self._env_count


class RotatingBatcher(FifoBatcher):
    """After each rollout of all envs, returns the last `group_count` rollouts of one env group.

    The groups are selected round-robin. Updates are therefore frequent, each uses long sequences,
    and no step is used twice. The steps are copied to a ring buffer.
    """

    def __init__(self, env_count: int, rollout: int, group_count: int, fields: Schema) -> None:
        super().__init__(env_count)
        self._rollout, self._group_count, self._group_index = rollout, group_count, 0
        self._timestep_count = rollout * group_count + 1
        self._latest_timesteps = np.zeros(env_count, np.int64)
        self._ring: Arrays = {}
        self._batch_rows: Tensor | None = None
        self.nbytes = self._timestep_count * env_count * get_row_bytes(fields)

    def add_chunk(self, chunk: Chunk) -> None:
        super().add_chunk(chunk)
        envs, source = self.get_local_env_indices(chunk), Batch(chunk.storage, chunk.row_indices)
        if not self._ring:  # use a real row, because skipped rows still pass through the network
            first_row = chunk.row_indices[0, :1].expand(self._timestep_count * self._env_count)
            self._ring = Batch(chunk.storage, first_row).gather(chunk.storage)
            self._ring["done_flags"][:] = TERMINATED | SKIPPED
        rows, done_flags = self._get_rows(envs, 0, self._rollout + 1), self._ring["done_flags"]
        # A chunk starts with the previous chunk's last timestep, unless its envs were restarted.
        restarted = (done_flags[rows[0]] ^ source["done_flags"][0]) & DONE > 0
        all_rows = self._get_rows(envs, 0, self._timestep_count)
        done_flags[all_rows[:, restarted]] = TERMINATED | SKIPPED
        for name, field in self._ring.items():
            # The first timestep keeps the outcome of the previous chunk's last action.
            start = int(name in ("reward", "done_flags") or name.startswith(FINAL_PREFIX))
            field[rows[start:]] = source[name][start:]
        self._latest_timesteps[envs] += self._rollout

    def get_batch(self) -> Batch:
        self._group_index = (self._group_index + 1) % self._group_count
        envs = np.arange(self._group_index, self._env_count, self._group_count)
        self._batch_rows = self._get_rows(envs, 1 - self._timestep_count, 1)
        return Batch(self._ring, self._batch_rows)

    def release_batch(self) -> None:
        super().release_batch()
        if self._batch_rows is not None:  # a slow group may be selected again without new steps
            self._ring["done_flags"][self._batch_rows] |= SKIPPED
        self._batch_rows = None

    def _get_rows(self, envs: np.ndarray, start: int, stop: int) -> Tensor:
        """Return [stop - start, B] ring indices of the timesteps relative to each env's latest."""
        timesteps = self._latest_timesteps[envs] + np.arange(start, stop)[:, None]
        rows = timesteps % self._timestep_count * self._env_count + envs
        return torch.as_tensor(rows, device=self._ring["done_flags"].device)


class SplitBatcher(FifoBatcher):
    """Passes `splitters[i](chunk)` to `batchers[i]`. Its batch is the list of their batches."""

    def __init__(
        self, env_count: int, batchers: list[Feed], splitters: Sequence[Callable[[Chunk], Chunk]]
    ) -> None:
        super().__init__(env_count)
        self._batchers, self._splitters = batchers, splitters
        self.nbytes = sum(batcher.nbytes for batcher in batchers)

    def add_chunk(self, chunk: Chunk) -> None:
        super().add_chunk(chunk)
        for batcher, split_chunk in zip(self._batchers, self._splitters, strict=True):
            batcher.add_chunk(split_chunk(chunk))

    def get_batch(self) -> Any:
        return [batcher.get_batch() for batcher in self._batchers]

    def release_batch(self) -> None:
        for batcher in self._batchers:
            batcher.release_batch()
        super().release_batch()


class StagingBuffer:
    """Storage for one batch. Its addresses are constant, so a CUDA graph can read it."""

    def __init__(self, fields: Schema, rollout_length: int, env_count: int, device: str) -> None:
        self._timestep_count, self._device = rollout_length + 1, device
        self._env_capacity = self.free_env_count = env_count
        self._storage = allocate_empty_tensors(fields, self._timestep_count * env_count, device)
        self.nbytes = self._timestep_count * env_count * get_row_bytes(fields)

    def allocate_chunk(self, env_slice: slice, policy_version: int) -> Chunk:
        """Reserve uninitialized storage for the B envs in `env_slice`.

        Args:
            env_slice: Global env indices. B must not exceed `free_env_count`.
            policy_version: Version of the oldest weights that produced the data.

        Returns:
            A chunk with [T + 1, B] row indices. Releasing it frees every chunk in this buffer.
        """
        env_count = env_slice.stop - env_slice.start
        start_row = (self._env_capacity - self.free_env_count) * self._timestep_count
        self.free_env_count -= env_count
        stop_row = start_row + self._timestep_count * env_count
        row_indices = torch.arange(start_row, stop_row, device=self._device).view(-1, env_count)
        return Chunk(self._storage, row_indices, env_slice, policy_version, self._release_all)

    def _release_all(self) -> None:
        self.free_env_count = self._env_capacity
