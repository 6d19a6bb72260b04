"""The handling of lives for ale-py and EnvPool. The emulator's equivalent is in `episodes.py`."""

import numpy as np

FIRE_ACTION = 1  # the index of FIRE in every action set that contains it


class LifeTracker:
    """Detects lost lives, and replaces the first `life_fire_steps` actions of each with FIRE."""

    def __init__(self, life_loss: bool, life_fire_steps: int) -> None:
        self._life_loss, self._life_fire_steps = life_loss, life_fire_steps

    def reset(self, lives: np.ndarray) -> None:
        self._lives, self._remaining_steps = lives, (lives > 0) * self._life_fire_steps

    def override_actions(self, actions: np.ndarray) -> np.ndarray:
        return np.where(self._remaining_steps > 0, FIRE_ACTION, actions)

    def update(self, lives: np.ndarray, is_done: np.ndarray) -> np.ndarray:
        """Return the [B] `LIFE_LOST` flags. Where `is_done`, `lives` is of the next episode."""
        is_lost = (lives < self._lives) & ~is_done
        self._lives = lives
        self._remaining_steps -= 1
        self._remaining_steps[is_done] = 0
        self._remaining_steps[is_lost | (is_done & (lives > 0))] = self._life_fire_steps
        return is_lost & self._life_loss
