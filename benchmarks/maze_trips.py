"""Tests whether maze agents use their recurrent state, by counting their steps per goal.

    python benchmarks/maze_trips.py RUN_DIR [RUN_DIR ...]

The goal is fixed for an episode, so an agent that remembers it reaches it faster after the first
time. As a control, each agent also runs with its recurrent state reset at every goal.
"""

from itertools import islice
from typing import Literal

import numpy as np
import torch
from harness import run_benchmark

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import EVALUATION_STREAM, generate_seeds
from asyncrl.errors import OptionError
from asyncrl.evaluation.episodes import iterate_steps


def record_goals(
    checkpoint: Checkpoint, episode_count: int, device: str, reset_state: bool
) -> np.ndarray:
    """Return a [steps, episodes] mask of the steps that reach the goal, on a fixed set of mazes."""
    torch.manual_seed(0)
    env = resolve_env(checkpoint.config.env, checkpoint.config.env_kwargs)
    envs = env.backends["cuda" if device == "cuda" else "native"](episode_count)
    seeds, goal_masks = generate_seeds(0, episode_count, EVALUATION_STREAM), []
    actor = restore_actor(checkpoint, device)
    for step in islice(iterate_steps(actor, envs, seeds, envs_on_device=device == "cuda"), 1, None):
        goal_masks.append(step["reward"] > 0)
        if reset_state:
            step["state"] = step["state"] * ~goal_masks[-1][:, None]
        if step["done_flags"].any():
            break
    return torch.stack(goal_masks).cpu().numpy()


def format_goal_statistics(goal_mask: np.ndarray) -> str:
    """Steps per goal include the steps toward goals that were not reached."""
    goal_counts = goal_mask.sum(0)
    first_goal_steps = np.where(goal_counts > 0, goal_mask.argmax(0) + 1, len(goal_mask))
    first_mean = first_goal_steps.sum() / (goal_counts > 0).sum()
    later_mean = (len(goal_mask) - first_goal_steps).sum() / np.maximum(goal_counts - 1, 0).sum()
    standard_error = goal_counts.std() / len(goal_counts) ** 0.5
    return (
        f"{goal_counts.mean():5.1f} ± {standard_error:.1f} goals per episode; "
        f"first goal {first_mean:4.0f} steps, later goals {later_mean:4.0f}"
    )


def main(
    run_dirs: tuple[str, ...], /, episodes: int = 256, device: Literal["cpu", "cuda"] = "cpu"
) -> None:
    if not run_dirs:
        raise OptionError("specify at least one run directory")
    for run_directory in run_dirs:
        checkpoint = RunDirectory(run_directory).load()
        print(f"{run_directory}: core {checkpoint.config.core}, {checkpoint.steps:,} steps")
        for reset_state in [False, True] if checkpoint.config.core != "none" else [False]:
            text = format_goal_statistics(record_goals(checkpoint, episodes, device, reset_state))
            print(f"  {'state reset' if reset_state else 'as trained':12}  {text}")


if __name__ == "__main__":
    run_benchmark(main, __doc__)
