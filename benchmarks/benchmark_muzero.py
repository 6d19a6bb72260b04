"""Measures MuZero: steps and seconds to solve envs, or the tree operations' fraction of a search.

    python benchmarks/benchmark_muzero.py solve [--envs CartPole-v1] [--variants muzero] [--seeds 0]
    python benchmarks/benchmark_muzero.py trees

Each prints the rows of a table. --seconds is the time limit of each run.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from harness import create_job, fit_temporary_run, measure_seconds, run_benchmark

from asyncrl.models.muzero import MuZeroActor
from asyncrl.utils.tensors import allocate_tensors

type EnvName = Literal["CartPole-v1", "MiniGrid-DoorKey-5x5-v0", "Acrobot-v1", "LunarLander-v3"]
type Variant = Literal["muzero", "no-reanalysis", "appo"]

TARGET_RETURNS: dict[EnvName, float] = {
    "CartPole-v1": 450, "MiniGrid-DoorKey-5x5-v0": 0.9, "Acrobot-v1": -100, "LunarLander-v3": 200,
}  # fmt: skip
VARIANT_OPTIONS: dict[Variant, dict[str, Any]] = {
    "muzero": {"algo": "muzero"},
    "no-reanalysis": {"algo": "muzero", "reanalysis": 0.0},
    "appo": {"algo": "appo"},
}
SEARCH_ENV_COUNT, SEARCH_COUNT = 256, 100


def train_to_target(env: EnvName, variant: Variant, seed: int, seconds: float) -> str:
    start, options = time.perf_counter(), VARIANT_OPTIONS[variant] | {"seed": seed}
    target = TARGET_RETURNS[env]
    with fit_temporary_run(env, target_return=target, seconds=seconds, **options) as run:
        suffix = "" if run.stopped_by == "target_return" else f", only to {run.return_mean}"
    return f"{run.steps:,} in {time.perf_counter() - start:.0f} s{suffix}"


@torch.inference_mode()
def measure_tree_fraction(env: str) -> str:
    """All of a search's time outside network calls counts as tree operations."""
    job = create_job({"env": env, "algo": "muzero", "device": "cpu"}, core_count=1)
    actor, network_seconds = MuZeroActor(job.config, job.spec), []
    torch.set_num_threads(1)
    torch.nn.init.normal_(actor.model.heads.weight, std=0.1)  # a uniform prior gives shallow trees

    def add_timer(network: Callable[..., Any]) -> Callable[..., Any]:
        def call_network(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = network(*arguments)
            network_seconds.append(time.perf_counter() - start)
            return result

        return call_network

    search = replace(actor._search, recurrent_inference=add_timer(actor.model.recurrent_inference))
    step = allocate_tensors(job.spec.step_fields, SEARCH_ENV_COUNT, "cpu")
    for name in job.spec.observations:
        step[name].random_(2)
    predict_root = add_timer(lambda: actor.model.predict(actor.model.encode_observation(step)))
    search(predict_root(), None, greedy=False)
    network_seconds.clear()
    seconds = sum(
        measure_seconds(lambda: search(predict_root(), None, greedy=False))
        for _ in range(SEARCH_COUNT)
    )
    return f"{1 - sum(network_seconds) / seconds:.0%} of {seconds / SEARCH_COUNT * 1e3:.1f} ms"


def main(
    measurement: Literal["solve", "trees"],
    /,
    envs: tuple[EnvName, ...] = tuple(TARGET_RETURNS)[:2],
    variants: tuple[Variant, ...] = tuple(VARIANT_OPTIONS),
    seeds: tuple[int, ...] = (0, 1, 2),
    seconds: float = 600,
) -> None:
    for env in envs:
        if measurement == "trees":
            print(f"| {env} | {measure_tree_fraction(env)} |")
            continue
        for variant in variants:
            cells = "; ".join(train_to_target(env, variant, seed, seconds) for seed in seeds)
            print(f"| {env} | {variant} | {cells} |", flush=True)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
