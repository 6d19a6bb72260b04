"""Runs the GPU tests, the checks of `asyncrl doctor`, and the targets for an H100 with 16 cores.

    python scripts/check_gpu.py                  # all stages
    python scripts/check_gpu.py tests maze pong  # these stages, in this order

The exit status is 1 if a stage fails or times out, or if a target is missed.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from benchmark_atari import GPU_ENV_COUNT, measure_gpu_frame_rate
from harness import report_target, run_benchmark
from sweep_throughput import measure_trial

from asyncrl.envs.atari.games import GAMES
from asyncrl.errors import RunError, make_unknown_name_error
from asyncrl.results.doctor.checks import run_checks
from asyncrl.results.doctor.machine import check_gpu
from asyncrl.results.doctor.report import CheckResult, print_report
from asyncrl.results.subprocesses import run_python
from asyncrl.results.timed_runs import TimedRun, run_training

STEADY_SECONDS = 6
STARTUP_TIMEOUT_SECONDS = 150  # includes compiling an env's kernels
MIN_EMULATION_FRAME_RATE = 1_000_000
TIMED_GAMES = list(GAMES)[::3]  # benchmark_atari.py times them all
MIN_ALE_TRAINING_FRACTION = 0.85  # of the rate of simulation alone


def check_command(arguments: list[str], timeout_seconds: float) -> bool:
    with run_python(arguments, timeout_seconds) as (_, output, error):
        print("\n".join(filter(None, [output, error])))
    return error is None


def check_doctor(device: str, timeout_seconds: float) -> bool:
    """Start no further check after `timeout_seconds`. Each check also has its own timeout."""
    deadline = time.monotonic() + timeout_seconds

    def iterate_results() -> Iterator[CheckResult]:
        for result in run_checks([f"{device}/"], 2, STARTUP_TIMEOUT_SECONDS):
            yield result
            if time.monotonic() > deadline:
                yield CheckResult("doctor", "failed", f"timed out after {timeout_seconds} s")
                return

    return print_report(iterate_results(), as_json=False)


def check_training_rate(env: str, backend: str, target: int, unit: str = "steps") -> bool:
    """`target` is in `unit`, steps or frames, per second."""
    flags = ["--env", env, "--device", "cuda", "--backend", backend]
    run = require_success(run_training(flags, STARTUP_TIMEOUT_SECONDS, STEADY_SECONDS))
    rate = run.steps_per_second * run.records[-1][unit] / run.records[-1]["steps"]
    name = f"{env} on the {backend} backend trains at {target:,} {unit}/s"
    return report_target(rate >= target, name, f"{rate:,.0f}")


def check_learning(env: str, target_return: int, target_seconds: int, max_seconds: int) -> bool:
    """Train with no flags except stop conditions. The target excludes the start-up time."""
    flags = ["--env", env, "--target-return", str(target_return), "--seconds", str(max_seconds)]
    run = require_success(run_training(flags, max_seconds + STARTUP_TIMEOUT_SECONDS))
    seconds, return_mean = run.summary["seconds"], run.summary["return_mean"]
    is_met = run.summary["stopped_by"] == "target_return" and seconds <= target_seconds
    result = (
        f"{math.nan if return_mean is None else return_mean:.1f} after {seconds:.0f} s and "
        f"{run.summary['steps']:,} steps ({run.config['device']}, {run.config['backend']} backend)"
    )
    return report_target(is_met, f"{env} reaches {target_return} in {target_seconds} s", result)


def check_emulation_rate() -> bool:
    """Launches kernels in the calling process, so its stage calls it in a subprocess."""
    rate = median(measure_gpu_frame_rate(game, GPU_ENV_COUNT) for game in TIMED_GAMES)
    name = f"the median of {len(TIMED_GAMES)} games runs at {MIN_EMULATION_FRAME_RATE:,} frames/s"
    is_met = report_target(rate >= MIN_EMULATION_FRAME_RATE, name, f"{rate:,.0f}")
    for size in 1024, GPU_ENV_COUNT:
        rates = [f"{n}: {measure_gpu_frame_rate('pong', size, n):,.0f}" for n in (1, 4, 16, 32)]
        print(f"{'':7}Pong's frames/s with {size} envs, by envs per warp:", *rates)
    return is_met


def check_ale_training_fraction() -> bool:
    flags = "--env ALE/Pong-v5 --device cuda --backend gymnasium"
    row = measure_trial(flags, STEADY_SECONDS, ("simulation", "training"))  # it has a timeout
    if "error" in row:
        raise RunError(row["error"])
    training, simulation = int(row["training"]), int(row["simulation"])
    name = f"Pong on ale-py trains at {MIN_ALE_TRAINING_FRACTION:.0%} of its simulation rate"
    is_met = training >= MIN_ALE_TRAINING_FRACTION * simulation
    return report_target(is_met, name, f"{training:,} of {simulation:,} steps/s")


def require_success(run: TimedRun) -> TimedRun:
    if run.error:
        raise RunError("\n".join([run.error, *run.output.splitlines()[-40:]]))
    return run


# This -m replaces the default `not slow`, so the slow GPU tests also run.
PYTEST_ARGUMENTS = ["-m", "pytest", str(Path(__file__).parents[1] / "tests"), "-m", "gpu"]
EMULATOR_CODE = "import check_gpu, sys; sys.exit(not check_gpu.check_emulation_rate())"
STAGES: dict[str, Callable[[], bool]] = {
    "tests": partial(check_command, [*PYTEST_ARGUMENTS, "-q", "-n8", "--tb=short"], 540),
    "doctor-cuda": partial(check_doctor, "cuda", timeout_seconds=540),
    "doctor-cpu": partial(check_doctor, "cpu", timeout_seconds=420),
    "maze": partial(check_training_rate, "dmlab_like", "cuda", 1_500_000),
    "emulator": partial(check_command, ["-c", EMULATOR_CODE], 420),
    "atari": partial(check_training_rate, "ALE/Pong-v5", "cuda", 400_000, unit="frames"),
    "pong": partial(check_learning, "ALE/Pong-v5", 18, target_seconds=30, max_seconds=100),
    "breakout": partial(check_learning, "ALE/Breakout-v5", 400, 300, max_seconds=300),
    "maze-native": partial(check_training_rate, "dmlab_like", "native", 150_000),
    "minigrid": partial(check_training_rate, "MiniGrid-MemoryS7-v0", "cuda", 500_000),
    "ale-py": check_ale_training_fraction,
}


def run_stage(name: str) -> bool:
    print(f"== {name}", flush=True)
    start = time.monotonic()
    try:
        is_passed = STAGES[name]()
    except RunError as error:
        print(error)
        is_passed = False
    status = "passed" if is_passed else "FAILED"
    print(f"== {name} {status} in {time.monotonic() - start:.0f} s\n", flush=True)
    return is_passed


def main(stages: tuple[str, ...] = tuple(STAGES), /) -> bool:
    for name in set(stages) - STAGES.keys():
        raise make_unknown_name_error("stage", name, STAGES)
    if (gpu := check_gpu(has_driver=True, timeout_seconds=120)).status != "passed":
        raise RunError(f"no usable GPU: {gpu.detail}")
    print(gpu.detail, flush=True)
    failed_stages = [name for name in stages if not run_stage(name)]
    print(f"Failed stages: {' '.join(failed_stages) or 'none'}")
    return not failed_stages


if __name__ == "__main__":
    run_benchmark(main, __doc__)
