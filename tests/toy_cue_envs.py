"""Envs that reward naming a random bit, which they present in different ways."""

import random
import sys

import gymnasium
import numpy as np
from gymnasium import spaces


class CueEnv(gymnasium.Env):
    """Two steps, each of which pays 0.5 if the action is the cue. Chance returns 0.5."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.cue = 0, self.draw_cue()
        return self.encode_cue(), {}

    def step(self, action):
        reward = 0.5 * (action == self.cue)
        self.step_count, self.cue = self.step_count + 1, self.draw_cue()
        return self.encode_cue(), float(reward), self.step_count == 2, False, {}

    def draw_cue(self):
        return int(self.np_random.integers(2))

    def encode_cue(self):
        return np.float32([self.cue])


class OffsetCueEnv(CueEnv):
    """The cue is added to `offset`, in float64, whatever `space_dtype` is."""

    def __init__(self, offset=100.0, space_dtype="float32"):
        self.observation_space, self.offset = spaces.Box(-1e12, 1e12, (1,), space_dtype), offset

    def encode_cue(self):
        return np.float64([self.offset + self.cue])


class TableCueEnv(CueEnv):
    """One column of a 24x20 table is the cue, and another is noise that is 1e5 times larger."""

    observation_space = spaces.Box(-np.inf, np.inf, (24, 20), np.float32)

    def encode_cue(self):
        table = np.zeros((24, 20), np.float32)
        table[:, 3], table[:, 11] = self.cue, self.np_random.normal(0, 1e5, 24)
        return table


class GlobalNoiseEnv(CueEnv):
    """Its reward and its observation's bias come from the global generator of `library`."""

    def __init__(self, library):
        self.library = library
        self.bias = self.draw_number()

    def draw_number(self):
        if self.library == "torch":
            return sys.modules["torch"].rand(()).item()
        return random.random() if self.library == "random" else np.random.random()

    def encode_cue(self):
        return np.float32([self.cue + self.bias])

    def step(self, action):
        observation, _, *flags = super().step(action)
        return observation, self.draw_number(), *flags
