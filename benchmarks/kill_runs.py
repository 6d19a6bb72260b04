"""Kills random processes of a run at random times, and checks that the run recovers.

After a child is killed, training must continue. After the parent is, all processes must exit within
ten seconds and leak no shared memory, and the run must resume from its last checkpoint.
"""

import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import read_metrics, report_target, run_benchmark, start_command

from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.errors import RunError
from asyncrl.results.subprocesses import list_session_processes

MODES_AND_WORKER_COUNTS = [("sync", 2), ("async", 2), ("sync", 1), ("serial", 1)]
PROGRESS_TIMEOUT_SECONDS, EXIT_TIMEOUT_SECONDS = 60, 10
MAX_CHILD_KILLS = 4  # per training session, which aborts after five failures of one worker


def start_training(
    path: str, env: str, mode: str, worker_count: int
) -> AbstractContextManager[psutil.Popen]:
    flags = f"--mode {mode} --workers {worker_count} --seconds 3600 --checkpoint-seconds 0.1"
    return start_command("train", "--env", env, "--run-dir", path, *flags.split())


def require(condition: bool, error_message: str) -> None:
    if not condition:
        raise RunError(f"FAILED: {error_message}")


def wait_until(condition: Callable[[], bool], timeout_seconds: float, error_message: str) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        require(time.monotonic() < deadline, f"{error_message} after {timeout_seconds} s")
        time.sleep(0.05)


def wait_for_progress(parent: psutil.Popen, path: str) -> None:
    """Wait for two new metrics records, because the first may be from before this call."""

    def read_last_step() -> int:
        require(parent.poll() is None, f"the run exited with status {parent.returncode}")
        return max((record["steps"] for record in read_metrics(path)), default=0)

    for _ in range(2):
        step = read_last_step()
        wait_until(lambda: read_last_step() > step, PROGRESS_TIMEOUT_SECONDS, "no new step")  # noqa: B023


def kill_parent(parent: psutil.Popen) -> float:
    """Return the seconds until all of the run's processes have exited."""
    start = time.monotonic()
    require(parent.poll() is None, f"the run exited with status {parent.returncode}")
    parent.kill()
    wait_until(
        lambda: not list_session_processes(parent.pid), EXIT_TIMEOUT_SECONDS, "orphans remain"
    )
    return time.monotonic() - start


def kill_children(parent: psutil.Popen, path: str, rng: random.Random, max_kills: int) -> list[str]:
    """Kill random processes until `parent` is selected, and return a label for each selection.

    A third of the kills do not wait for training, so they hit startup or recovery.
    """
    labels: list[str] = []
    while True:
        if is_training := rng.random() < 2 / 3 or len(labels) + 1 == max_kills:
            wait_for_progress(parent, path)
        phase = "while training" if is_training else "while starting or recovering"
        time.sleep(rng.uniform(0, 1 if is_training else 2))
        target = rng.choice(list_session_processes(parent.pid))
        if target.pid == parent.pid or len(labels) in (MAX_CHILD_KILLS, max_kills - 1):
            return [*labels, f"the parent, {phase}"]
        with suppress(psutil.NoSuchProcess):
            target.kill()
            labels.append(f"a child, {phase}")


def main(kills: int = 100, env: str = "CartPole-v1", seed: int = 0) -> None:
    rng, kill_counts, exit_seconds = random.Random(seed), Counter[str](), []
    initial_shared_files = set(Path("/dev/shm").iterdir())
    with TemporaryDirectory() as path:
        directory, saved_step = RunDirectory(path), 0
        while kill_counts.total() < kills:
            with start_training(path, env, *rng.choice(MODES_AND_WORKER_COUNTS)) as parent:
                kill_counts.update(kill_children(parent, path, rng, kills - kill_counts.total()))
                exit_seconds.append(kill_parent(parent))
            leaked_files = set(Path("/dev/shm").iterdir()) - initial_shared_files
            require(not leaked_files, f"leaked shared memory: {leaked_files}")
            step = directory.load().steps if directory.contains_run else 0
            require(step >= saved_step, f"the checkpoint's step fell from {saved_step} to {step}")
            saved_step, logged_steps = step, [record["steps"] for record in read_metrics(path)]
            require(logged_steps == sorted(logged_steps), "the logged steps are not monotonic")
            print(f"{kill_counts.total()} kills; the run is at step {saved_step:,}", flush=True)
        with start_training(path, env, *MODES_AND_WORKER_COUNTS[0]) as parent:
            wait_for_progress(parent, path)
            exit_seconds.append(kill_parent(parent))
    for label, count in sorted(kill_counts.items()):
        print(f"{count:4} x {label}")
    report_target(True, "recovery", f"all processes exited within {max(exit_seconds):.1f} s")


if __name__ == "__main__":
    run_benchmark(main, __doc__)
