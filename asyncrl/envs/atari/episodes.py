"""Env steps and resets: frame skip, sticky actions, no-op starts, lives and the frame limit."""

import numpy as np

from asyncrl.envs.atari.console import load_game, run_frame, start_game
from asyncrl.envs.atari.games import FIRE
from asyncrl.envs.atari.ram_rules import get_variable
from asyncrl.envs.atari.settings import Autoreset
from asyncrl.envs.atari.state import GAME_OVER, LIVES, REWARD
from asyncrl.envs.kernels.intrinsics import copy_record
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.rng import random_int
from asyncrl.envs.kernels.simulator import Record
from asyncrl.spec import DONE, LIFE_LOST, SKIPPED, TERMINATED, TRUNCATED

PROBABILITY_ONE = 1 << 30  # probabilities are fixed-point numbers with this scale

# Fields that `Settings` also has are copied from it by name.
OPTION_FIELDS = [
    ("action_inputs", "u1", 18),  # the input bits of each action
    ("frameskip", "i8"),
    ("sticky_threshold", "i8"),  # `repeat_action_probability` in fixed point
    ("max_num_frames_per_episode", "i8"),
    ("is_single_env", "?"),
    ("noop_max", "i8"),
    ("fire_on_reset", "?"),
    ("life_fire_steps", "i8"),
    ("episodic_life", "?"),
    ("life_loss_info", "?"),
    ("life_loss", "?"),
    ("reward_clipping", "?"),
    ("cached_resets", "?"),
    ("autoreset", "i8"),
    ("rendered_frame_count", "i8"),  # the last frames of a step, which an observation may use
]
STATE_FIELDS = [
    ("rng", "u8"),
    ("truncation_frame", "i8"),  # the episode frame number at which the episode is truncated
    ("step_count", "i8"),  # in this episode
    ("fire_end_step", "i8"),  # FIRE replaces the action while `step_count` is lower
    ("dropped_frame_count", "i8"),  # final frames of the last step, if the episode ended in it
    ("lives", "i4"),
    ("frame_number", "i4"),
    ("episode_frame_number", "i4"),
    ("gym_done_flags", "u1"),  # of the last step, as the Gymnasium API reports them
    ("is_done", "?"),
]


@jit_function
def reset_env(env: Record, assets: np.ndarray) -> None:
    options, console = assets[0].options, env.console
    if options.cached_resets:
        copy_record(console, assets[0].start_states[random_int(env, len(assets[0].start_states))])
    else:
        _emulate_reset(env, options, assets[0].tables)
    limit = options.max_num_frames_per_episode
    env.truncation_frame = limit + (0 if options.is_single_env else console.episode_frame_count)
    env.step_count = env.dropped_frame_count = 0
    env.is_done = False
    _update_info(env)
    env.fire_end_step = options.life_fire_steps if env.lives > 0 else 0


@jit_function
def step_env(env: Record, assets: np.ndarray, action: int) -> tuple[float, int]:
    """Apply the action index `action`. Return the reward and the done flags for the launcher."""
    options = assets[0].options
    if env.is_done:
        if options.autoreset == Autoreset.DISABLED:
            return 0.0, 0
        env.gym_done_flags = 0
        return 0.0, TERMINATED | SKIPPED
    inputs = FIRE if env.step_count < env.fire_end_step else options.action_inputs[action] & 0xFF
    reward = _repeat_action(env, options, assets[0].tables, inputs)
    if options.reward_clipping:
        reward = min(max(reward, -1), 1)
    done_flags = _get_done_flags(env, options)
    env.gym_done_flags = TERMINATED if options.life_loss_info and _is_life_lost(env) else done_flags
    env.is_done = done_flags & DONE != 0
    env.step_count += 1
    if not done_flags and get_variable(env.console, LIVES) < env.lives:
        env.fire_end_step = env.step_count + options.life_fire_steps
        done_flags = LIFE_LOST if options.life_loss else 0
    _update_info(env)
    return float(reward), done_flags if options.autoreset == Autoreset.SAME_STEP else 0


@jit_function
def _emulate_reset(env: Record, options: Record, tables: Record) -> None:
    console = env.console
    if console.reset_count == 0:
        load_game(console, tables)
        env.frame_number += console.episode_frame_count
    start_game(console, tables)
    env.frame_number += console.episode_frame_count
    for frame in range(max(random_int(env, options.noop_max), int(options.fire_on_reset))):
        _step_frame(env, options, tables, FIRE if options.fire_on_reset and frame == 0 else 0, True)
        if get_variable(console, GAME_OVER):
            start_game(console, tables)


@jit_function
def _repeat_action(env: Record, options: Record, tables: Record, inputs: int) -> int:
    """Run `options.frameskip` frames, or fewer if the episode ends. Return their total reward."""
    reward = env.dropped_frame_count = 0
    for remaining_count in range(options.frameskip - 1, -1, -1):
        _step_frame(env, options, tables, inputs, remaining_count < options.rendered_frame_count)
        reward += get_variable(env.console, REWARD)
        if _get_done_flags(env, options):
            env.dropped_frame_count = remaining_count + 1
            break
    return reward


@jit_function
def _step_frame(env: Record, options: Record, tables: Record, inputs: int, render: bool) -> None:
    console = env.console
    if random_int(env, PROBABILITY_ONE) >= options.sticky_threshold:
        console.last_action_inputs = inputs
    run_frame(console, tables, console.last_action_inputs, render)
    console.episode_frame_count += 1
    env.frame_number += 1


@jit_function
def _get_done_flags(env: Record, options: Record) -> int:
    if get_variable(env.console, GAME_OVER) or (options.episodic_life and _is_life_lost(env)):
        return TERMINATED
    return TRUNCATED if env.console.episode_frame_count >= env.truncation_frame else 0


@jit_function
def _is_life_lost(env: Record) -> bool:
    return 0 < get_variable(env.console, LIVES) < env.lives


@jit_function
def _update_info(env: Record) -> None:
    env.lives = 0 if get_variable(env.console, GAME_OVER) else get_variable(env.console, LIVES)
    env.episode_frame_number = env.console.episode_frame_count
