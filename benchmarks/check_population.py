"""Trains a CartPole population with mostly unsuitable learning rates, with and without selection.

    python benchmarks/check_population.py [--seeds 0 1 2]

It exits with status 1 unless most members solve the task with selection, and most fail without.
"""

from statistics import median

from harness import fit_temporary_run, read_metrics, report_target, run_benchmark

from asyncrl.config import Config

LEARNING_RATES = (1e-8, 1e-7, 1e-6, 1e-6, 3e-4, 0.3, 1.0, 3.0)
STEPS_PER_MEMBER, TARGET_RETURN = 600_000, 450


def measure_final_returns(seed: int, generation_steps: int) -> list[float]:
    member_count = len(LEARNING_RATES)
    with fit_temporary_run(
        "CartPole-v1", seed=seed, policies=member_count, policy_lrs=LEARNING_RATES,
        generation_steps=generation_steps, steps=STEPS_PER_MEMBER * member_count,
    ) as run:  # fmt: skip
        record = read_metrics(run.dir)[-1]
    return [record[f"member{index}/return_mean"] for index in range(member_count)]


def main(seeds: tuple[int, ...] = (0, 1, 2)) -> bool:
    results = []
    for seed in seeds:
        for label, generation_steps in {"with": Config.generation_steps, "without": 0}.items():
            returns = measure_final_returns(seed, generation_steps)
            is_met = (median(returns) >= TARGET_RETURN) == bool(generation_steps)
            result = " ".join(f"{value:3.0f}" for value in returns)
            results.append(report_target(is_met, f"seed {seed}, {label:7} selection", result))
    return all(results)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
