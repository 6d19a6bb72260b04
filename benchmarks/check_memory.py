"""Checks that a run's memory is constant over time, and grows with --envs only as the buffers do.

    python benchmarks/check_memory.py MINUTES [the flags of asyncrl.train]

Memory is the proportional set size of all the run's processes. File-backed pages, such as
libraries, are excluded: their proportion changes when other programs start.
"""

import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import create_job, report_target, start_command, wait_for_success

from asyncrl.cli import handle_command_errors
from asyncrl.options import validate_options
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.train import parse_arguments
from asyncrl.utils.hardware import get_allowed_core_count

MAX_RATIO = 1.05
WARMUP_FRACTION, SAMPLE_INTERVAL_SECONDS = 0.1, 2


def measure_megabytes(root: psutil.Process) -> float:
    kibibytes = 0
    for process in root, *root.children(recursive=True):
        with suppress(OSError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kibibytes += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", text)))
    return kibibytes * 1024 / 1e6


def sample_memory(flags: list[object], interval_seconds: float) -> list[float]:
    samples = []
    with TemporaryDirectory() as path, start_command("train", "--run-dir", path, *flags) as process:
        while process.poll() is None:
            samples.append(measure_megabytes(process))
            time.sleep(interval_seconds)
        wait_for_success(process)
    return samples


def check_growth_over_time(flags: list[str], minutes: float) -> bool:
    samples = sample_memory([*flags, "--seconds", 60 * minutes], SAMPLE_INTERVAL_SECONDS)
    samples = samples[round(WARMUP_FRACTION * len(samples)) : -3]  # the last are of the shutdown
    low, high = min(samples), max(samples)
    result = f"{low:,.0f} to {high:,.0f} MB, {high / low - 1:.1%} apart"
    return report_target(high <= low * MAX_RATIO, f"over {minutes:g} minutes", result)


def check_growth_with_envs(flags: list[str]) -> bool:
    options, core_count = validate_options(parse_arguments(flags)), get_allowed_core_count()
    default_env_count, sizes = create_job(options, core_count).config.envs, []
    for env_count in default_env_count, 10 * default_env_count:
        job = create_job(options | {"envs": env_count}, core_count)
        learner = job.create_learner(SingleProcessGroup())
        buffer_bytes = job.estimate_buffer_bytes(learner.algorithm, learner.state_dict())["cpu"]
        run_flags = [*flags, "--envs", env_count, "--steps", 3 * job.config.batch_size]
        peak_size, buffer_size = max(sample_memory(run_flags, 0.1)), buffer_bytes / 1e6
        print(f"{env_count:,} envs: peak {peak_size:,.0f} MB, buffers {buffer_size:,.0f} MB")
        sizes.append((peak_size, buffer_size))
    (small_peak, small_buffers), (large_peak, large_buffers) = sizes
    ratio = (large_peak - small_peak) / (large_buffers - small_buffers)
    return report_target(ratio <= MAX_RATIO, "memory growth / buffer growth", f"{ratio:.2f}")


if __name__ == "__main__":
    with handle_command_errors(interrupt_status=1):
        is_constant = check_growth_over_time(sys.argv[2:], minutes=float(sys.argv[1]))
        sys.exit(0 if check_growth_with_envs(sys.argv[2:]) and is_constant else 1)
