"""The trainer that runs a learner in the current process."""

import time
from collections.abc import Callable

from asyncrl.config import StopConfig
from asyncrl.learner.learner import Learner, Progress
from asyncrl.protocols import LearnerState, Sampler
from asyncrl.runner.stop_conditions import get_met_stop_conditions


class LocalTrainer:
    def __init__(self, limits: StopConfig, learner: Learner, sampler: Sampler) -> None:
        self.learner, self.sampler, self._limits = learner, sampler, limits

    def train_for(self, seconds: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Train on at least one batch, and continue for `seconds` or until a stop condition."""
        learner, deadline = self.learner, time.monotonic() + seconds
        while True:
            learner.run_iteration(self.sampler)
            returns = learner.episodes.recent_returns
            is_finished = get_met_stop_conditions(self._limits, learner.steps, returns, seconds=0)
            if is_finished or time.monotonic() >= deadline or should_stop():
                return

    def get_progress(self) -> Progress:
        learner = self.learner
        busy = self.sampler.get_busy_seconds() | {"learner": learner.busy_seconds}
        return Progress(learner.steps, learner.episodes, learner.policy_lag, learner.metrics, busy)

    def get_state(self) -> LearnerState:
        return self.learner.state_dict()

    def load_state(self, state: LearnerState) -> None:
        self.learner.load_state_dict(state)
        self.sampler.publish_weights(self.learner.algorithm.version)
