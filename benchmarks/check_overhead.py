"""Measures the overhead of supervision and of the metrics writers in `sync` mode.

    python benchmarks/check_overhead.py [the flags of asyncrl.train]

Throughput varies between runs by more than these costs, so each is measured directly, as a fraction
of the workers' total time.
"""

import os
import sys
import time
import timeit
from statistics import fmean

import psutil
from harness import fit_temporary_run, report_target

from asyncrl.artifacts.metrics_file import MetricsRecord
from asyncrl.config import Options
from asyncrl.loggers.metrics import STAGES
from asyncrl.results.timed_runs import compute_steps_per_second
from asyncrl.train import parse_arguments

RUN_SECONDS, WARMUP_RECORD_COUNT, MAX_OVERHEAD = 26, 3, 0.02


def measure_writer_cpu_seconds() -> float:
    """Workers are the children that have loaded torch. All others belong to the metrics writers."""
    children = psutil.Process().children(recursive=True)
    writers = [c for c in children if not any("libtorch" in m.path for m in c.memory_maps())]
    return sum(sum(writer.cpu_times()[:2]) for writer in writers)


def main(user_options: Options) -> bool:
    records: list[MetricsRecord] = []
    cpu_seconds = {}

    def handle_record(record: MetricsRecord) -> bool:
        """The root process's interval excludes both measurements of the writers, which are slow."""
        records.append(record)
        if len(records) == WARMUP_RECORD_COUNT:
            cpu_seconds["writers"] = measure_writer_cpu_seconds()
            cpu_seconds["root process"] = time.process_time()
        if is_last := record["seconds"] > RUN_SECONDS:
            cpu_seconds["root process"] = time.process_time() - cpu_seconds["root process"]
            cpu_seconds["writers"] = measure_writer_cpu_seconds() - cpu_seconds["writers"]
        return is_last

    os.environ["WANDB_MODE"] = "offline"
    options = {"wandb": "overhead", "tensorboard": True, "mode": "sync", "device": "cpu"}
    with fit_temporary_run(callback=handle_record, **user_options | options) as run:
        worker_count, timed = run.config.workers or 1, records[WARMUP_RECORD_COUNT - 1 :]
    worker_seconds = (timed[-1]["seconds"] - timed[0]["seconds"]) * worker_count
    fractions = {name: seconds / worker_seconds for name, seconds in cpu_seconds.items()}
    fractions["pauses"] = 1 - fmean(sum(r[f"busy_{stage}"] for stage in STAGES) for r in timed[2:])
    timer = timeit.Timer("counter[0] += 1", "counter = memoryview(bytearray(8)).cast('q')")
    max_heartbeat_rate = compute_steps_per_second(timed) / worker_count  # at most one per step
    fractions["heartbeats"] = min(timer.repeat(number=10**6)) / 10**6 * max_heartbeat_rate
    print(", ".join(f"{name} {fraction:.2%}" for name, fraction in fractions.items()))
    tracking, supervision = fractions.pop("writers"), sum(fractions.values())
    result = f"supervision at most {supervision:.2%}, tracking {tracking:.2%}"
    return report_target(max(supervision, tracking) < MAX_OVERHEAD, "overhead", result)


if __name__ == "__main__":
    sys.exit(0 if main(parse_arguments(sys.argv[1:])) else 1)
