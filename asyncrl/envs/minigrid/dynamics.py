"""The transition function: actions, rewards and termination."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.minigrid import cells
from asyncrl.envs.minigrid.catalog import Family
from asyncrl.envs.minigrid.cells import CLOSED_DOOR, EMPTY, LOCKED_DOOR, OPEN_DOOR, TYPE_MASK
from asyncrl.envs.minigrid.state import NEIGHBOR_OFFSETS
from asyncrl.spec import TERMINATED, TRUNCATED

TURN_LEFT, TURN_RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, NO_OP = range(7)

TIME_PENALTY = 0.9  # the fraction of the success reward that is subtracted at `max_steps`


@register_jitable
def step(env: Record, assets: np.ndarray, action: int) -> tuple[float, int]:
    _apply_action(env, action)
    env.step_count += 1
    is_success, is_failure = _check_termination(env)
    reward = 1 - TIME_PENALTY * (env.step_count / env.max_steps) if is_success else 0.0
    done_flags = TERMINATED if is_success or is_failure else 0
    if env.step_count >= env.max_steps:
        done_flags |= TRUNCATED
    return reward, done_flags


@register_jitable
def _apply_action(env: Record, action: int) -> None:
    front_position = env.agent_position + NEIGHBOR_OFFSETS[env.direction]
    cell = env.grid[front_position]
    if action == TURN_LEFT:
        env.direction = (env.direction - 1) % 4
    elif action == TURN_RIGHT:
        env.direction = (env.direction + 1) % 4
    elif action == FORWARD and cell < cells.MIN_SOLID:
        env.agent_position = front_position
    elif action == PICK_UP and env.carrying == EMPTY and _can_pick_up(env, cell):
        env.grid[front_position], env.carrying = EMPTY, cell
    elif action == DROP and cell == EMPTY:
        env.grid[front_position], env.carrying = env.carrying, EMPTY
    elif action == TOGGLE:
        env.grid[front_position] = _toggle_cell(cell, env.carrying)


@register_jitable
def _can_pick_up(env: Record, cell: int) -> bool:
    # Carrying the cue would make Memory trivial.
    return cells.MIN_SOLID <= cell < cells.MIN_OPAQUE and env.family != Family.MEMORY


@register_jitable
def _toggle_cell(cell: int, carrying: int) -> int:
    cell_type, color = cell & TYPE_MASK, cell & cells.COLOR_MASK
    if cell_type == OPEN_DOOR:
        return CLOSED_DOOR | color
    if cell_type == CLOSED_DOOR or (cell_type == LOCKED_DOOR and carrying == cells.KEY | color):
        return OPEN_DOOR | color
    if cell_type == cells.BOX:
        return EMPTY  # a box is replaced by its contents, and all boxes in these tasks are empty
    return cell


@register_jitable
def _check_termination(env: Record) -> tuple[bool, bool]:
    """Return whether the episode ends in success, and whether it ends in failure."""
    if env.family == Family.MEMORY:
        return env.agent_position == env.target_position, env.agent_position == env.failure_position
    if env.family == Family.RED_BLUE_DOORS:
        is_red_open = env.grid[env.red_door_position] == OPEN_DOOR | cells.RED
        is_blue_open = env.grid[env.target_position] == OPEN_DOOR | cells.BLUE
        return is_blue_open and is_red_open, is_blue_open and not is_red_open
    if env.family == Family.UNLOCK:
        return env.grid[env.target_position] & TYPE_MASK == OPEN_DOOR, False
    if env.family == Family.UNLOCK_PICKUP:
        return env.carrying & TYPE_MASK == cells.BOX, False
    if env.family == Family.KEY_CORRIDOR:
        return env.carrying & TYPE_MASK == cells.BALL, False
    return env.grid[env.agent_position] == cells.GOAL, env.grid[env.agent_position] == cells.LAVA
