"""The learner's iteration: acquire chunks, update the model, publish its weights."""

import math
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import cast

import numpy as np
import torch

from asyncrl.config import BatchConfig
from asyncrl.errors import RunError
from asyncrl.learner.batchers import Batch
from asyncrl.learner.episode_stats import EpisodeStats, ReturnAccumulator, StartTracker
from asyncrl.protocols import Algorithm, Chunk, EpisodeUpdate, LearnerState, ProcessGroup, Sampler
from asyncrl.spec import AGENT_STEP_COUNT, SKIPPED, get_raw_rewards

# A sampler has slots for two batches, so new weights are used within three.
_MAX_STALE_BATCHES = 20


@dataclass(frozen=True)
class Progress:
    steps: int
    episodes: EpisodeStats
    policy_lag: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    busy_seconds: dict[str, float] = field(default_factory=dict)  # cumulative, by stage


class Learner:
    """Trains `algorithm` on the envs in `env_shard`. `steps` and `episodes` cover all ranks."""

    def __init__(
        self, config: BatchConfig, algorithm: Algorithm, peers: ProcessGroup, env_shard: slice
    ) -> None:
        self.algorithm = algorithm
        self.steps = 0
        self.episodes = EpisodeStats()
        self.metrics: dict[str, float] = {}
        self.policy_lag = self.busy_seconds = 0.0
        self._config, self._peers, self._env_shard = config, peers, env_shard
        self._returns, self._starts = ReturnAccumulator(config.envs), StartTracker(config.envs)
        self._sampled_version, self._stale_batch_count = -1, 0

    def run_iteration(self, sampler: Sampler) -> None:
        """Collect one batch and train on it. If an exception interrupts that, drop the batch."""
        algorithm, batcher = self.algorithm, self.algorithm.batcher
        chunks = []
        try:
            while batcher.needs_chunk():
                chunks.append(sampler.acquire_chunk())
                batcher.add_chunk(chunks[-1])
            start = time.perf_counter()
            if chunks:
                episode_update, step_count = self._gather_episodes(chunks)
                self._measure_policy_lag(chunks)
            self.metrics = algorithm.update(batcher.get_batch(), self.steps)
            if not all(map(math.isfinite, self.metrics.values())):
                raise RunError(f"the loss is not finite at step {self.steps:,}; try a lower --lr")
            sampler.publish_weights(algorithm.version)
        finally:
            batcher.release_batch()
        if chunks:
            self.steps += step_count
            self._record_episodes(episode_update)
        self.busy_seconds += time.perf_counter() - start

    def state_dict(self) -> LearnerState:
        state = self.algorithm.state_dict() | {"steps": self.steps} | self.episodes.state_dict()
        return cast(LearnerState, state)

    def load_state_dict(self, state: LearnerState) -> None:
        self.algorithm.load_state_dict(dict(state))
        self.steps = state["steps"]
        self.episodes = EpisodeStats.from_state(state)

    def _measure_policy_lag(self, chunks: list[Chunk]) -> None:
        """Raise `RunError` if the sampler has stopped receiving weights."""
        versions = [chunk.policy_version for chunk in chunks]
        self.policy_lag = self.algorithm.version - fmean(versions)
        is_stale = self._sampled_version == max(versions) < self.algorithm.version
        self._stale_batch_count = self._stale_batch_count + 1 if is_stale else 0
        self._sampled_version = max(versions)
        if self._stale_batch_count >= _MAX_STALE_BATCHES:
            raise RunError(
                f"the policy lag is {self.policy_lag:,.0f} updates and growing: the sampler has "
                f"received no new weights in {_MAX_STALE_BATCHES} batches"
            )

    def _gather_episodes(self, chunks: list[Chunk]) -> tuple[EpisodeUpdate, int]:
        """Return the episodes in all ranks' `chunks`, and the number of steps in them."""
        outcomes = np.concatenate(list(map(self._compute_outcomes, chunks)), 2)
        current_starts, env_count = self._starts.current_starts, self._config.envs
        if self._peers.world_size > 1:
            rows = self._all_gather(np.vstack([*outcomes, current_starts[self._env_shard]]))
            outcomes, current_starts = rows[:-1].reshape(len(outcomes), -1, env_count), rows[-1]
        returns, starts, done_flags, step_counts = outcomes
        end_step = self.steps + len(returns) * env_count
        arrays = returns, starts, done_flags.astype(np.uint8), current_starts
        return EpisodeUpdate(*arrays, end_step, env_count), int(step_counts.sum())

    def _compute_outcomes(self, chunk: Chunk) -> np.ndarray:
        """Return [4, T, B]: each row's episode return and start, done flags and step count."""
        batch = Batch(chunk.storage, chunk.row_indices)
        rewards = get_raw_rewards(chunk.storage)[chunk.row_indices].cpu().numpy()
        done_flags = batch["done_flags"].cpu().numpy()
        step_counts = done_flags[1:] & SKIPPED == 0
        if AGENT_STEP_COUNT in chunk.storage:
            step_counts = batch[AGENT_STEP_COUNT][:-1].cpu().numpy()
        returns = self._returns.update(chunk.env_slice, rewards, done_flags)
        starts = self._starts.update(chunk.env_slice, done_flags, self.steps)
        return np.stack([returns, starts, done_flags[1:], step_counts])

    def _all_gather(self, local_rows: np.ndarray) -> np.ndarray:
        """Concatenate all ranks' [rows, B] `local_rows` along the env axis.

        This is where ranks wait for the slowest sampler. It runs on the host, because a rank that
        waits on its GPU cannot send heartbeats.
        """
        rows = np.zeros((len(local_rows), self._config.envs))
        rows[:, self._env_shard] = local_rows
        return self._peers.sum(torch.from_numpy(rows)).numpy()

    def _record_episodes(self, update: EpisodeUpdate) -> None:
        self.episodes.add_episodes(update)
        self.metrics = self.metrics | self.algorithm.record_episodes(update)
        if (reported_returns := self.algorithm.get_reported_returns()) is not None:
            self.episodes = EpisodeStats(self.episodes.count, reported_returns)
