"""Checks the operating system, the processor, the memory, torch, the driver and the GPUs."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from asyncrl.results.doctor.report import CheckResult
from asyncrl.results.subprocesses import run_command, run_python
from asyncrl.utils.hardware import get_allowed_core_count, get_available_memory


def check_host() -> Iterator[CheckResult]:
    system = platform.platform()
    with suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    yield CheckResult("os", "passed", system)
    yield CheckResult("processor", "passed", _get_processor_name())
    cores = f"{get_allowed_core_count()} allowed of {psutil.cpu_count()}"
    yield CheckResult("cores", "passed", f"{cores}, load average {psutil.getloadavg()[0]:.1f}")
    available, total = get_available_memory() / 2**30, psutil.virtual_memory().total / 2**30
    yield CheckResult("memory", "passed", f"{available:.1f} GiB available of {total:.1f}")


def check_torch(timeout_seconds: float) -> CheckResult:
    return _run_probe("torch", "torch", timeout_seconds)


def check_driver(timeout_seconds: float) -> CheckResult:
    """Ask the driver, which also reports the GPUs that torch cannot use."""
    if not shutil.which("nvidia-smi"):
        return CheckResult("driver", "skipped", "nvidia-smi is not installed")
    command = [
        "nvidia-smi",
        "--query-gpu=driver_version,name,compute_mode",
        "--format=csv,noheader",
    ]
    try:
        process = run_command(command, timeout_seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        return CheckResult("driver", "failed", str(error))
    lines = (process.stdout.strip() or process.stderr.strip()).splitlines()
    if process.returncode:  # as on a cluster's CPU nodes, which share the GPU nodes' software
        return CheckResult("driver", "skipped", " ".join(["nvidia-smi failed:", *lines[:1]]))
    return CheckResult("driver", "passed", "; ".join(f"{x} compute mode" for x in sorted({*lines})))


def check_gpu(has_driver: bool, timeout_seconds: float) -> CheckResult:
    """Fail if the driver has a GPU that torch cannot use, and skip if neither has one."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return CheckResult("gpu", "skipped", f"CUDA_VISIBLE_DEVICES={visible_devices!r} hides all")
    result = _run_probe("gpu", "expected-gpu" if has_driver else "gpu", timeout_seconds)
    return result if result.detail else CheckResult("gpu", "skipped", "torch finds no GPU")


def _run_probe(name: str, subject: str, timeout_seconds: float) -> CheckResult:
    arguments = ["-m", "asyncrl.results.doctor.probe", "result.txt", subject]
    with run_python(arguments, timeout_seconds) as (directory, output, error):
        if error:
            return CheckResult(name, "failed", error, output=output)
        return CheckResult(name, "passed", (directory / "result.txt").read_text())


def _get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
