"""When a run stops."""

from collections.abc import Sequence
from statistics import fmean

from asyncrl.config import StopConfig
from asyncrl.learner.episode_stats import RETURN_WINDOW

STOP_CONDITIONS = ("target_return", "steps", "seconds")
DEFAULT_SECONDS = 540.0


def get_met_stop_conditions(
    config: StopConfig, steps: int, recent_returns: Sequence[float], seconds: float
) -> list[str]:
    """Return the names of the reached limits. `seconds` counts this training session only."""
    is_comparable = config.target_return is not None and len(recent_returns) >= RETURN_WINDOW
    mean = fmean(recent_returns) if is_comparable else None
    return [
        name
        for name, value in zip(STOP_CONDITIONS, (mean, steps, seconds), strict=True)
        if None not in (value, getattr(config, name)) and value >= getattr(config, name)
    ]
