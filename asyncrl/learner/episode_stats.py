"""Accumulates rewards into episode returns, and estimates their mean."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from random import Random
from statistics import fmean
from typing import Any, Self

import numpy as np

from asyncrl.protocols import EpisodeUpdate
from asyncrl.spec import DONE, SKIPPED

RETURN_WINDOW = 100
_MAX_COHORT_SIZE = 1000  # a larger cohort is subsampled

# A rare, very long episode is a straggler, which does not delay later ones. When it ends, it joins
# a later cohort, at most one per interval of episodes, because stragglers may all end together.
_MIN_STRAGGLER_LENGTH = 1000
_MAX_STRAGGLER_FRACTION = 0.05
_STRAGGLER_INTERVAL = 16


def get_episode_end_mask(done_flags: np.ndarray) -> np.ndarray:
    """Return a boolean mask, shaped like `done_flags`, of the steps that end an episode."""
    return (done_flags & DONE > 0) & (done_flags & SKIPPED == 0)


class ReturnAccumulator:
    """The undiscounted return of each env's current episode."""

    def __init__(self, env_count: int) -> None:
        self._returns = np.zeros(env_count)

    def update(self, env_slice: slice, rewards: np.ndarray, done_flags: np.ndarray) -> np.ndarray:
        """Add a chunk's [T + 1, B] arrays; return the [T, B] episode returns after each step."""
        done = done_flags & DONE > 0
        initial = np.where(done[0], 0, self._returns[env_slice])  # a restarted env starts from 0
        totals = np.cumsum(np.vstack([initial, rewards[1:]]), 0)
        # The timestep at which each row's episode started, or 0 if that was in an earlier chunk.
        starts = np.maximum.accumulate(done * np.arange(len(totals))[:, None])
        returns = totals - np.where(starts > 0, np.take_along_axis(totals, starts, 0), 0)
        self._returns[env_slice] = returns[-1]
        return returns[:-1] + rewards[1:]


class StartTracker:
    """When each env's current episode started, as the run's step count at that timestep.

    Attributes:
        current_starts: [envs]; infinite until an env's first chunk.
    """

    def __init__(self, env_count: int) -> None:
        self.current_starts = np.full(env_count, np.inf)

    def update(self, env_slice: slice, done_flags: np.ndarray, steps: int) -> np.ndarray:
        """Add a chunk's [T + 1, B] flags; return the [T, B] start of each step's episode."""
        timestep_steps = steps + len(self.current_starts) * np.arange(len(done_flags))[:, None]
        previous_starts = np.minimum(self.current_starts[env_slice], steps)
        starts = np.where(done_flags & DONE > 0, timestep_steps, previous_starts)
        starts = np.maximum.accumulate(starts)
        self.current_starts[env_slice] = starts[-1]
        return starts[:-1]


class EpisodeStats:
    """The number of completed episodes, and the returns of the latest `RETURN_WINDOW` or more.

    Of the episodes that start together, the short ones end first, so the latest to end are a biased
    sample. An episode is therefore pending until all that started no later have ended. Those that
    become reportable together are a cohort, which enters and leaves `recent_returns` as a whole.
    """

    def __init__(self, count: int = 0, recent_returns: Iterable[float] = ()) -> None:
        self.count, self.recent_returns = count, list(recent_returns)
        self.reported_count = 0  # of the episodes that have entered `recent_returns`
        self._cohorts = deque([self.recent_returns])
        self._pending = np.zeros((0, 2))  # each episode's start and return
        self._watermark = 0.0  # a current episode that started earlier is a straggler
        self._stragglers: list[float] = []  # the returns of those that await a cohort
        self._first_start = 0.0  # earlier episodes are not reported

    @classmethod
    def from_state(cls, state: Any) -> Self:
        """Invert `state_dict`."""
        stats = cls(state["episodes"], state["recent_returns"])
        if order := state.get("episode_order"):
            stats.reported_count, stats._watermark, stats._first_start, pending, *stragglers = order
            stats._stragglers = stragglers
            stats._pending = np.frombuffer(bytes.fromhex(pending)).reshape(-1, 2)
        return stats

    @property
    def return_mean(self) -> float | None:
        return fmean(self.recent_returns) if self.recent_returns else None

    def exclude_episodes_before(self, steps: int) -> None:
        """Never report the episodes that started before the run's step `steps`."""
        self._watermark = self._first_start = steps
        self._pending, self._stragglers = np.zeros((0, 2)), []

    def add_episodes(self, update: EpisodeUpdate) -> None:
        is_end = get_episode_end_mask(update.done_flags)
        ended = np.stack([update.starts[is_end], update.returns[is_end]], 1)
        self.count += len(ended)
        ended = ended[ended[:, 0] >= self._first_start]
        is_straggler = ended[:, 0] < self._watermark
        self._stragglers += ended[is_straggler, 1].tolist()
        # After a restart of all envs, the longer episodes of the pending cohorts never end.
        oldest_start = min(update.current_starts.min(), update.starts[0].min())
        pending = self._pending[self._pending[:, 0] >= oldest_start]
        pending = np.concatenate([pending, ended[~is_straggler]])
        self._advance_watermark(update, pending[:, 0])
        is_ready = pending[:, 0] < self._watermark
        self._pending = pending[~is_ready]
        if is_ready.any():
            self._add_cohort(pending[is_ready, 1].tolist())

    def state_dict(self) -> dict[str, Any]:
        pending = self._pending.tobytes().hex()  # a long list would be slow to copy
        order = [
            self.reported_count,
            self._watermark,
            self._first_start,
            pending,
            *self._stragglers,
        ]
        returns = list(self.recent_returns)
        return {"episodes": self.count, "recent_returns": returns, "episode_order": order}

    def _advance_watermark(self, update: EpisodeUpdate, ended_starts: np.ndarray) -> None:
        """Move the watermark to the start of the oldest current episode that is no straggler."""
        starts = update.current_starts
        starts = np.sort(starts[(starts >= self._watermark) & (starts < np.inf)])
        starts = np.append(starts, update.end_step)
        min_age = _MIN_STRAGGLER_LENGTH * update.steps_per_timestep
        if straggler_count := int((starts < update.end_step - min_age).sum()):
            candidates = starts[: straggler_count + 1]
            ended_starts = np.sort(ended_starts[ended_starts >= starts[0]])
            max_counts = _MAX_STRAGGLER_FRACTION * np.searchsorted(ended_starts, candidates)
            straggler_count = np.flatnonzero(np.arange(len(candidates)) <= max_counts)[-1]
        self._watermark = float(starts[straggler_count])

    def _add_cohort(self, returns: list[float]) -> None:
        counts = self.reported_count, self.reported_count + len(returns)
        straggler_count = counts[1] // _STRAGGLER_INTERVAL - counts[0] // _STRAGGLER_INTERVAL
        returns += self._stragglers[:straggler_count]
        del self._stragglers[:straggler_count]
        self.reported_count += len(returns)
        if len(returns) > _MAX_COHORT_SIZE:
            returns = Random(0).sample(returns, _MAX_COHORT_SIZE)
        self._cohorts.append(returns)
        size = len(self.recent_returns) + len(returns)
        while size - len(self._cohorts[0]) >= RETURN_WINDOW:
            size -= len(self._cohorts.popleft())
        self.recent_returns = list(chain.from_iterable(self._cohorts))
