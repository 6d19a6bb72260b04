"""A discount factor that follows the rate at which episodes are truncated."""

import torch
from torch import Tensor

from asyncrl.protocols import ProcessGroup
from asyncrl.spec import SKIPPED, TRUNCATED

_MIN_GAMMA = 0.9


class AdaptiveGamma:
    """Limits the horizon 1 / (1 - gamma) to half the mean number of steps per truncation.

    A truncation bootstraps from a final observation, on which the value function is not trained.
    With a longer horizon, its extrapolation error feeds back into the targets and can diverge.
    """

    def __init__(self, peers: ProcessGroup) -> None:
        self._peers = peers
        self._step_count = self._truncation_count = 0

    def update(self, done_flags: Tensor) -> None:
        """Count the steps and the truncations of the global batch, from this rank's flags."""
        counts = torch.stack([(done_flags & SKIPPED) == 0, done_flags == TRUNCATED]).sum((1, 2))
        step_count, truncation_count = self._peers.sum(counts).tolist()
        self._step_count += step_count
        self._truncation_count += truncation_count

    def get_max_gamma(self) -> float:
        return max(_MIN_GAMMA, round(1 - 2 * self._truncation_count / max(1, self._step_count), 3))

    def state_dict(self) -> dict[str, int]:
        return {"step_count": self._step_count, "truncation_count": self._truncation_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._step_count, self._truncation_count = state["step_count"], state["truncation_count"]
