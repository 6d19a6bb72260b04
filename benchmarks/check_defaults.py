"""Trains on envs that have no preset, with only a step limit, and prints a table of returns.

    python benchmarks/check_defaults.py [--only ENV_NAME_SUBSTRING ...] [--seeds 0 1 2]

It needs `pip install "gymnasium[box2d,mujoco]" popgym vizdoom`, and uses one core.
"""

import os
from statistics import fmean

import gymnasium
from harness import fit_temporary_run, run_benchmark

from asyncrl.errors import OptionError

STEP_LIMITS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "MountainCar-v0": 200_000,
    "MountainCarContinuous-v0": 150_000,
    "FrozenLake-v1": 150_000,
    "LunarLander-v3": 500_000,
    "BipedalWalker-v3": 400_000,
    "HalfCheetah-v5": 2_000_000,
    "Hopper-v5": 400_000,
    "Walker2d-v5": 400_000,
    "popgym:popgym-RepeatPreviousEasy-v0": 300_000,
    "popgym:popgym-RepeatFirstEasy-v0": 300_000,
    "popgym:popgym-CountRecallEasy-v0": 300_000,
    "popgym:popgym-PositionOnlyCartPoleEasy-v0": 200_000,
    "vizdoom.gymnasium_wrapper:VizdoomBasic-v1": 200_000,
}
RANDOM_EPISODE_COUNT = 20


def measure_random_return(env_name: str) -> float:
    returns = [0.0] * RANDOM_EPISODE_COUNT
    with gymnasium.make(env_name) as env:
        env.action_space.seed(0)
        for episode in range(RANDOM_EPISODE_COUNT):
            env.reset(seed=episode)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                returns[episode] += float(reward)
    return fmean(returns)


def measure_trained_return(env_name: str, seed: int) -> float | None:
    with fit_temporary_run(env_name, steps=STEP_LIMITS[env_name], seed=seed) as run:
        return run.return_mean


def format_return(value: float | None) -> str:
    return "no episode" if value is None else f"{value:,.{2 if abs(value) < 10 else 0}f}"


def main(only: tuple[str, ...] = ("",), seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    if not (env_names := [name for name in STEP_LIMITS if any(text in name for text in only)]):
        raise OptionError(f"--only matches none of {', '.join(STEP_LIMITS)}")
    # On one core a run has one worker, so its result is independent of the machine's core count.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Env | Steps | Random policy | Trained, by seed |\n|---|---|---|---|")
    for name in env_names:
        returns = "; ".join(format_return(measure_trained_return(name, seed)) for seed in seeds)
        label, baseline = name.rpartition(":")[2], format_return(measure_random_return(name))
        print(f"| {label} | {STEP_LIMITS[name]:,} | {baseline} | {returns} |", flush=True)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
