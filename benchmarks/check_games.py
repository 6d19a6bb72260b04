"""Trains on two PettingZoo envs, and evaluates the agents in PettingZoo's own loop.

    python benchmarks/check_games.py [--seeds 0 1 2] [--spread-seconds 60] [--connect-seconds 180]

It exits with status 1 unless the return on simple_spread is 25% better than a random policy's, and
the win rate on Connect Four against a random policy is 95%.
"""

from statistics import fmean
from typing import Any

import mpe2  # noqa: F401 (importing registers its ids)
import pettingzoo
from harness import fit_temporary_run, report_target, run_benchmark

import asyncrl

SPREAD, CONNECT_FOUR = "mpe/simple_spread-v4", "classic/connect_four-v3"
MIN_IMPROVEMENT, MIN_WIN_RATE = 0.25, 0.95
EPISODE_COUNT = 1000


def train_agents(env_name: str, **options: Any) -> tuple[Any, int]:
    with fit_temporary_run(env_name, **options) as run:
        return asyncrl.load(run.dir), run.steps


def measure_spread_return(agents: Any | None) -> float:
    """If `agents` is None, the actions are random."""
    env, returns = pettingzoo.make("parallel", SPREAD), [0.0] * EPISODE_COUNT
    for episode in range(EPISODE_COUNT):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            actions = {name: env.action_space(name).sample() for name in env.agents}
            observations, rewards, *_ = env.step(agents.act(observations) if agents else actions)
            returns[episode] += fmean(rewards.values())
    return fmean(returns)


def measure_win_rate(agents: Any) -> float:
    """The trained agent samples its actions, and moves first in half of the episodes."""
    env, win_count = pettingzoo.make("aec", CONNECT_FOUR), 0
    for episode in range(EPISODE_COUNT):
        env.reset(seed=episode)
        trained_name = env.possible_agents[episode % 2]
        for name in env.agent_iter():
            observation, reward, terminated, _, _ = env.last()
            win_count += name == trained_name and reward > 0
            if terminated:
                env.step(None)
            elif name == trained_name:
                env.step(agents[name].act(observation))
            else:
                env.step(env.action_space(name).sample(observation["action_mask"]))
    return win_count / EPISODE_COUNT


def main(
    seeds: tuple[int, ...] = (0, 1, 2), spread_seconds: float = 60, connect_seconds: float = 180
) -> bool:
    baseline, results = measure_spread_return(None), []
    print(f"simple_spread with a random policy: {baseline:.1f}", flush=True)
    for seed in seeds:
        for critic in "shared", "central":
            agents, steps = train_agents(SPREAD, seed=seed, critic=critic, seconds=spread_seconds)
            improvement = 1 - (return_mean := measure_spread_return(agents)) / baseline
            name = f"seed {seed}, {critic} critic, {steps:,} steps"
            result = f"{return_mean:.1f}, {improvement:.0%} better"
            results.append(report_target(improvement >= MIN_IMPROVEMENT, name, result))
        agents, steps = train_agents(CONNECT_FOUR, seed=seed, self_play=4, seconds=connect_seconds)
        name, win_rate = f"seed {seed}, Connect Four, {steps:,} steps", measure_win_rate(agents)
        results.append(report_target(win_rate >= MIN_WIN_RATE, name, f"{win_rate:.1%} wins"))
    return all(results)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
