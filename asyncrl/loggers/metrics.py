"""Computes metrics records from training progress and from the envs' `info`."""

import logging
from collections import defaultdict

from asyncrl.artifacts.metrics_file import MetricsRecord
from asyncrl.learner.learner import Progress
from asyncrl.parallel.heartbeat import InfoSums
from asyncrl.utils.stopwatch import Stopwatch

STAGES = ("envs", "policy", "learner")
_MAX_INFO_KEYS = 200  # an env that generates keys must not fill the metrics file

log = logging.getLogger("asyncrl")


class ThroughputMeter:
    """Each record's rates and busy fractions cover the time since the previous record."""

    def __init__(self, start: Progress, frames_per_step: int, previous_seconds: float) -> None:
        self._frames_per_step, self._previous_seconds = frames_per_step, previous_seconds
        self._stopwatch = Stopwatch()
        self._last_sample = 0.0, start

    @property
    def elapsed_seconds(self) -> float:
        """Since this training session started, without the time for which it was suspended."""
        return self._stopwatch.elapsed_seconds

    def close(self) -> None:
        self._stopwatch.close()

    def create_record(self, progress: Progress) -> MetricsRecord:
        (last_time, last), now = self._last_sample, self.elapsed_seconds
        self._last_sample = now, progress
        busy_fractions = {}
        for stage in STAGES:  # clamped, because a restarted worker's counter starts from 0
            busy_seconds = progress.busy_seconds.get(stage, 0) - last.busy_seconds.get(stage, 0)
            busy_fractions[stage] = min(max(busy_seconds / (now - last_time), 0), 1)
        return {
            "seconds": round(self._previous_seconds + now, 4),
            "steps": progress.steps,
            "frames": progress.steps * self._frames_per_step,
            "steps_per_s": round((progress.steps - last.steps) / (now - last_time), 1),
            "episodes": progress.episodes.count,
            "return_mean": progress.episodes.return_mean,
            "policy_lag": progress.policy_lag,
            **progress.metrics,
            **{f"busy_{stage}": round(fraction, 3) for stage, fraction in busy_fractions.items()},
            "bottleneck": max(busy_fractions, key=busy_fractions.__getitem__),
        }


class InfoMetrics:
    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._known_keys: set[str] = set()

    def add_sums(self, message: InfoSums) -> None:
        for key, (total, count) in message.sums.items():
            if key in self._known_keys or self._register_key(key):
                self._totals[key] += total
                self._counts[key] += count
        new_keys = [key for key in message.ignored_keys if key not in self._known_keys]
        if new_keys := list(filter(self._register_key, new_keys)):
            log.warning("Not numeric, so excluded from the metrics: %s", ", ".join(new_keys))

    def pop_means(self) -> dict[str, float]:
        """Return the means since the previous call."""
        means = {key: total / self._counts[key] for key, total in sorted(self._totals.items())}
        self._totals.clear()
        self._counts.clear()
        return means

    def _register_key(self, key: str) -> bool:
        if len(self._known_keys) == _MAX_INFO_KEYS:
            return False
        self._known_keys.add(key)
        if len(self._known_keys) == _MAX_INFO_KEYS:
            log.warning("Only the first %d keys of info become metrics", _MAX_INFO_KEYS)
        return True
