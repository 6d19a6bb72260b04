"""Checks that `train` rejects each oversized run with status 2, within 10 s and 2 GB.

python benchmarks/check_size_limits.py
"""

import subprocess
import sys
import time
from contextlib import suppress
from tempfile import TemporaryDirectory

import psutil

MAX_SECONDS, MAX_BYTES = 10, 2 * 10**9
CASES = [
    "--envs 1e9",
    "--rollout 1e7",
    "--hidden 1000000 1000000",
    "--envs 1000000 --rollout 100000",
    "--hidden 65536 65536",
    "--core lstm --core-size 16384",
    "--policies 1024 --hidden 1024 1024",
    "--envs 65536 --minibatch 65536 --workers 1024",
    "--algo apex --replay-size 1e9",
    "--algo apex --minibatch 16000000 --hidden 2048",
    "--algo apex --atoms 4096 --hidden 65536",
    "--algo muzero --envs 65536 --simulations 16384",
]


def check_rejection(flags: str) -> bool:
    """Run `train` with `flags`, kill it at either limit, and print its measurements."""
    command = [sys.executable, "-m", "asyncrl.train", "--env", "CartPole-v1", "--device", "cpu"]
    start, peak_bytes, seconds = time.monotonic(), 0, 0.0
    with (
        TemporaryDirectory() as directory,
        psutil.Popen(
            [*command, *flags.split(), "--run-dir", directory], stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                if (seconds := time.monotonic() - start) > MAX_SECONDS or peak_bytes > MAX_BYTES:
                    process.kill()
            time.sleep(0.01)
        print(f"{flags}: status {process.returncode}, {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB")
        print(f"  {process.stderr.read().strip()}")
        return process.returncode == 2


if __name__ == "__main__":
    results = [check_rejection(flags) for flags in CASES]
    sys.exit(0 if all(results) else 1)
