"""The unit in which off-policy algorithms learn values, so that the rewards' scale is irrelevant.

The replay buffer stores raw rewards, and each minibatch is divided by the current scale.
"""

import logging
import math
from typing import Any

import numpy as np
import torch

from asyncrl.config import ReplayConfig
from asyncrl.models.normalizer import Moments, RunningMeanStd
from asyncrl.protocols import ProcessGroup
from asyncrl.spec import SKIPPED, TRUNCATED
from asyncrl.utils.numba_cache import njit_cached

log = logging.getLogger("asyncrl")


class RewardScale:
    """The root mean square of the nonzero rewards so far, or 1 without `normalize_rewards`.

    Args:
        env_count: This rank's envs.
        max_value: The largest value that the network can represent. The scale increases if needed,
            so that no discounted return so far exceeds `max_value` times the scale.
        min_scale: Replaces the root mean square.

    Attributes:
        value: The divisor of rewards, as of the last `update`. It is equal on all ranks.
    """

    def __init__(
        self,
        config: ReplayConfig,
        env_count: int,
        max_value: float = math.inf,
        min_scale: float | None = None,
    ) -> None:
        self._config, self._max_value, self._min_scale = config, max_value, min_scale
        self._stats, self._return_bound = RunningMeanStd(1), 0.0
        self._power_sums = np.zeros(3)  # of the nonzero rewards since `update`, to powers 0, 1, 2
        self._discounted_sums = np.zeros(env_count)
        self._has_warned = False
        self.value = 1.0

    def add_rewards(self, envs: np.ndarray, rewards: np.ndarray, done_flags: np.ndarray) -> None:
        """Record the [T, B] raw `rewards` and `done_flags` of the [B] local env indices `envs`."""
        clip, gamma = self._config.reward_clip or math.inf, float(self._config.gamma)
        rewards = rewards.astype(np.float64).clip(-clip, clip)
        bound = _accumulate_rewards(
            self._power_sums, self._discounted_sums, envs, rewards, done_flags.copy(), gamma
        )
        self._return_bound = max(self._return_bound, bound)

    def update(self, peers: ProcessGroup) -> None:
        """Recompute `value` from the rewards of all ranks, with one all-reduce."""
        bounds = np.zeros(peers.world_size)
        bounds[peers.rank] = self._return_bound
        totals = peers.sum(torch.from_numpy(np.concatenate([self._power_sums, bounds])))
        self._power_sums[:], self._return_bound = 0, float(totals[3:].max())
        if not self._config.normalize_rewards:
            self._warn_if_clipped()
            return
        if count := float(totals[0]):
            mean, mean_square = totals[1:3, None] / count
            self._stats.update(Moments(totals[:1], mean, (mean_square - mean**2).clamp(min=0)))
        self._refresh_value()

    def state_dict(self) -> dict[str, Any]:
        """Return entries for the algorithm's state."""
        state: dict[str, Any] = {}
        if self._config.normalize_rewards:
            state["reward_stats"] = {k: v.clone() for k, v in self._stats.state_dict().items()}
            if self._max_value < math.inf:
                state["return_bound"] = self._return_bound
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._config.normalize_rewards:
            self._stats.load_state_dict(state["reward_stats"])
            self._return_bound = state.get("return_bound", 0.0)
            self._refresh_value()

    def _refresh_value(self) -> None:
        rms = math.sqrt(float(self._stats.variance) + float(self._stats.mean) ** 2)
        min_scale = rms if self._min_scale is None else self._min_scale
        self.value = max(min_scale, self._return_bound / self._max_value) or 1.0

    def _warn_if_clipped(self) -> None:
        if self._return_bound > 2 * self._max_value and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Values are clipped to {self._max_value:g}, but discounted sums of absolute "
                "rewards exceed that; a new run with --normalize-rewards widens the range"
            )


@njit_cached()
def _accumulate_rewards(
    power_sums: Any, discounted_sums: Any, envs: Any, rewards: Any, done_flags: Any, gamma: float
) -> float:
    """Update both sums, and return a bound on the magnitude of the steps' discounted returns.

    `discounted_sums` discounts each env's past absolute rewards. If it never exceeds M, no return
    exceeds (1 + gamma) * M. It continues across a truncation, because values bootstrap there.
    """
    bound = 0.0
    for t in range(len(rewards)):
        for i, env in enumerate(envs):
            reward, flags = rewards[t, i], done_flags[t, i]
            if flags & SKIPPED:
                continue
            power_sums[0] += reward != 0
            power_sums[1] += reward
            power_sums[2] += reward * reward
            discounted_sums[env] = gamma * discounted_sums[env] + abs(reward)
            bound = max(bound, (1 + gamma) * discounted_sums[env])
            if flags == TRUNCATED and gamma < 1:  # the last reward may repeat indefinitely
                bound = max(bound, abs(reward) / (1 - gamma))
            elif flags:
                discounted_sums[env] = 0
    return bound
