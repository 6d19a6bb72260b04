"""A minimal simulator for the tests of the launchers and their Gymnasium adapters."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.spec import TERMINATED, TRUNCATED, EnvSpec, Leaf

NO_OP, TERMINATE = 0, 1
MAX_STEPS = 3


@register_jitable
def reset(env, assets):
    env.step_count = 0
    env.episode_id = random_int(env, 256)


@register_jitable
def step(env, assets, action):
    env.step_count += 1
    if action == TERMINATE:
        return float(env.step_count), TERMINATED
    return float(env.step_count), TRUNCATED if env.step_count == MAX_STEPS else 0


@register_jitable
def render(env, assets, observation, lane, lane_count):
    observation[0], observation[1] = env.step_count, env.episode_id


def make_counter(path=()):
    """Return a simulator that observes [step count, random episode id]; the count is the reward."""
    leaf = Leaf("numbers", (2,), "uint8", path)
    actions = {"action": Leaf("categories", (), "int64", low=(0,), high=(1,))}
    state = np.zeros(1, [("rng", "u8"), ("step_count", "i8"), ("episode_id", "i8")])
    return Simulator(EnvSpec({"obs": leaf}, actions), state, np.zeros(1), reset, step, render)
