"""Times every public command and function, at the default size and at ten times that.

    python benchmarks/benchmark_features.py [PART ...]

No default was tuned on the envs of `algorithms` and `backends`. It needs the dev and envpool
extras, and an idle machine. Each figure is one measurement.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import chdir, closing
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, Literal

import gymnasium
import harness
import numpy as np
from gymnasium import spaces
from harness import fit_temporary_run

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.learner.algorithms import ALGORITHMS
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export
from asyncrl.results.plots import plot
from asyncrl.results.timed_runs import compute_steps_per_second

type Part = Literal["start_up", "algorithms", "backends", "after_training", "long_logs"]

RECORDS_PER_WEEK = 7 * 86400 // 2
OBSERVATION_SPACES: dict[str, spaces.Space] = {
    "continuous": spaces.Box(-1, 1, (24,)),
    "categorical": spaces.MultiDiscrete([10] * 24),
    "image": spaces.Box(0, 255, (64, 64, 3), np.uint8),
}
OBSERVATION_SPACES["all three"] = spaces.Dict(OBSERVATION_SPACES.copy())
BACKENDS = {
    "Taxi-v4": ["gymnasium"],
    "MiniGrid-FourRooms-v0": ["gymnasium", "envpool", "native"],
    "ALE/Qbert-v5": ["gymnasium", "envpool", "native"],
}
AGENT_OPTIONS: dict[str, dict[str, Any]] = {
    "CartPole": {"env": "CartPole-v1", "steps": 60_000},
    "MiniGrid": {"env": "MiniGrid-FourRooms-v0", "steps": 1},
    "Qbert": {"env": "ALE/Qbert-v5", "steps": 1},
    "maze": {"env": "dmlab_like", "steps": 1},
    "maze, 10x weights": {"env": "dmlab_like", "steps": 1, "hidden": [1024], "core_size": 1024},
}


class NoOpEnv(gymnasium.Env):
    """Its steps have negligible cost, so only the trainer is timed."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._observations, self._step = [observation_space.sample() for _ in range(7)], 0

    def reset(self, **_: Any) -> tuple[Any, dict]:
        self._step = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._step = step = self._step + 1
        return self._observations[step % 7], float(step % 3), step == 100, False, {}


def measure_rates(env: Any, **options: Any) -> str:
    """Return steps/s after the first batch, with the default env count and with ten times that."""
    rates = []
    for _ in range(2):
        with fit_temporary_run(env, callback=partial(is_second_record, count()), **options) as run:
            rates.append(f"{compute_steps_per_second(harness.read_metrics(run.dir)):,.0f}")
        options |= {"envs": 10 * run.config.envs}
    return " / ".join(rates)


def is_second_record(record_indices: Iterator[int], _: object) -> bool:
    """That record is written 2 s after the first batch, or after the next batch if it is slower."""
    return next(record_indices) == 1


def time_call(function: Callable[..., object], *arguments: Any, **keywords: Any) -> str:
    return f"{harness.measure_seconds(function, *arguments, **keywords):.2f} s"


def time_command(command: str, *flags: object) -> str:
    return time_call(harness.run_command, command, *flags)


def print_row(*cells: object) -> None:
    print(*cells, sep=" | ", flush=True)


def fit_one_batch(env: str) -> int:
    """Return the default env count."""
    with fit_temporary_run(env, steps=1, rollout=4) as run:
        return run.config.envs


def time_startup() -> None:
    print_row("--help", time_command("train", "--help"))
    print_row("one batch", "command", "with 10x envs", "fit")
    for env in "CartPole-v1", "MiniGrid-FourRooms-v0", "ALE/Qbert-v5", "dmlab_like":
        env_count, cells = fit_one_batch(env), []  # it also compiles any kernels
        for size in env_count, 10 * env_count:
            flags = f"--env {env} --steps 1 --rollout 4 --envs {size} --run-dir {env}-{size}"
            cells.append(time_command("train", *flags.split()))
        print_row(env, *cells, time_call(fit_one_batch, env))


def time_algorithms() -> None:
    print_row("steps/s / with 10x envs", *OBSERVATION_SPACES)
    for algo in ALGORITHMS:
        action_space = spaces.Box(-1, 1, (4,)) if algo in ("sac", "td3") else spaces.Discrete(6)
        cells = []
        for observation_space in OBSERVATION_SPACES.values():
            make_env = partial(NoOpEnv, observation_space, action_space)
            try:
                cells.append(measure_rates(make_env, algo=algo, replay_warmup=0))
            except asyncrl.OptionError:
                cells.append("rejected")
        print_row(algo, *cells)


def time_backends() -> None:
    for env, backends in BACKENDS.items():
        print_row(env, *(f"{b} {measure_rates(env, backend=b, rollout=8)}" for b in backends))


def time_trained_agents() -> None:
    for name, options in AGENT_OPTIONS.items():
        with fit_temporary_run(**options) as run:
            path, directory, report = run.dir, RunDirectory(run.dir), partial(print_row, name)
            save_time = time_call(directory.save, directory.load())
            report("checkpoint", save_time, "load", time_call(asyncrl.load, path))
            report("resume", time_command("train", "--run-dir", path, "--steps", 1))
            report("act", f"{measure_act_seconds(path, options['env']) * 1e6:,.0f} µs")
            times = [f"{n}: {time_call(evaluate, path, n, max_steps=500)}" for n in (10, 100)]
            command_time = time_command("evaluate", path, "--max-steps", 500)
            report("evaluate", *times, "command", command_time)
            for video in "v.mp4", "v.gif":
                report(video, time_call(evaluate, path, 1, max_steps=500, video=video))
            export_time = time_call(export, path, "p.onnx")
            report("export", export_time, "command", time_command("export", path))


def measure_act_seconds(run_directory: Path, env_name: str, call_count: int = 500) -> float:
    agent = asyncrl.load(run_directory)
    with closing(gymnasium.make(env_name.replace("dmlab_like", "asyncrl/dmlab_like"))) as env:
        observation, _ = env.reset(seed=0)
    agent.act(observation)
    return fmean(harness.measure_seconds(agent.act, observation) for _ in range(call_count))


def time_long_logs() -> None:
    with fit_temporary_run("CartPole-v1", steps=20_000) as run:
        record = harness.read_metrics(run.dir)[-1]
        with RunDirectory(run.dir).metrics_file.open("w") as file:
            for index in range(RECORDS_PER_WEEK):
                steps = record["steps"] * index // RECORDS_PER_WEEK
                print(json.dumps(record | {"seconds": 2 * index, "steps": steps}), file=file)
        for index in range(10):
            shutil.copytree(run.dir, f"week/{index}")
    for name, path in {"a week's log": "week/0", "ten of them": "week"}.items():
        plot_time = time_call(plot, path, "p.png")
        print_row(name, "plot", plot_time, "command", time_command("plot", path))
    print_row("a week's log", "resume", time_command("train", "--run-dir", "week/0", "--steps", 1))


PARTS: dict[Part, Callable[[], None]] = {
    "start_up": time_startup,
    "algorithms": time_algorithms,
    "backends": time_backends,
    "after_training": time_trained_agents,
    "long_logs": time_long_logs,
}


def main(parts: tuple[Part, ...] = tuple(PARTS), /) -> None:
    for name in parts:
        with TemporaryDirectory() as working_directory, chdir(working_directory):
            print(f"\n{name}")
            PARTS[name]()


if __name__ == "__main__":
    harness.run_benchmark(main, __doc__)
