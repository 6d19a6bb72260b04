"""Small envs whose correct results are known."""

import ctypes
import math
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

LARGE_ARRAY = np.zeros(5_000_000, np.uint8)


class CounterEnv(gymnasium.Env):
    """Observes the episode's step count in one array that it mutates. Every reward is 1."""

    observation_space = spaces.Box(0, 1000, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3, terminate=False, truncate=True):
        self.length, self.terminate, self.truncate = length, terminate, truncate
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        done = self.count[0] >= self.length
        return self.count, 1.0, done and self.terminate, done and self.truncate, {}


class NoiseEnv(gymnasium.Env):
    """Random observations and rewards in any spaces. It rejects invalid and masked actions."""

    def __init__(self, observations=None, actions=None, length=20, masked=None):
        self.observation_space = observations or spaces.Box(-5, 50, (4,), np.float32)
        self.action_space = actions or spaces.Discrete(4)
        self.length, self.masked = length, masked
        self.inner = self.observation_space
        if masked == "observation":
            mask = spaces.MultiBinary(4)
            self.observation_space = spaces.Dict(observation=self.inner, action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inner.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside the action space"
        assert not self.masked or self.mask[action], f"{action} is masked"
        self.age += 1
        observation, info = self.observe()
        return observation, self.np_random.normal(), False, self.age >= self.length, info

    def observe(self):
        observation = self.inner.sample()
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        if self.masked == "observation":
            return {"observation": observation, "action_mask": self.mask}, {}
        return observation, {"action_mask": self.mask} if self.masked else {}


class RecallEnv(gymnasium.Env):
    """Only the first observation has a cue. The reward is 1 if the fourth action equals it."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.age += 1
        done = self.age == 4
        return 2, float(done and action == self.cue), done, False, {}


class FaultInjectionEnv(CounterEnv):
    """Causes `fault` on the fifth step of each episode, or `once` in the whole run."""

    def __init__(self, fault, only_in_children=False, once=False):
        super().__init__(length=20)
        in_child = b"multiprocessing" in Path("/proc/self/cmdline").read_bytes()
        self.fault, self.once = fault if in_child or not only_in_children else None, once
        self.episode_count = 0
        if self.fault == "constructor":
            raise ZeroDivisionError("the env's own message")

    def reset(self, **arguments):
        self.episode_count += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.count[0] == 5 and (not self.once or (self.episode_count > 3 and is_first_call())):
            match self.fault:
                case "raise":
                    raise ZeroDivisionError("the env's own message")
                case "segfault":
                    ctypes.string_at(0)
                case "hang":
                    Path("hanging").touch()
                    time.sleep(600)
                case "hang with the GIL":
                    Path("hanging").touch()
                    sum(range(10**15))
                case "nan reward":
                    reward = float("nan")
                case "infinite observation":
                    observation = observation * np.inf
                case "wrong shape":
                    observation = np.zeros(2, np.float32)
        return observation, reward, *rest


class InfoEmittingEnv(CounterEnv):
    """Puts numeric, nested, NaN, text and large array values in `info`."""

    def step(self, action):
        *results, _ = super().step(action)
        age = int(self.count[0])
        info = {"age": age, "stats": {"even": np.bool_(age % 2 == 0)}, "undefined": math.nan}
        return *results, info | {"[red]note\x1b[2J": "text", "blob": LARGE_ARRAY}


def is_first_call(name="first_call"):
    """Return True for exactly one caller in all processes, and create the file `name`."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def make_cartpole_or_exit():
    if "EXIT_ON_ENV_CREATION" in os.environ:
        os._exit(3)
    return gymnasium.make("CartPole-v1")
