"""Measures a run's cost in time, memory and energy."""

import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import torch

from asyncrl.loggers.energy import EnergyMeter
from asyncrl.utils.stopwatch import Stopwatch

type ResourceUsage = dict[str, Any]

_MAX_SAMPLE_INTERVAL_SECONDS = 30.0  # reading a process's memory map takes milliseconds


class ResourceMonitor:
    """Adds the usage of this process and its descendants to `previous`, a resumed run's totals."""

    def __init__(self, previous: ResourceUsage, gpu_count: int, track_energy: bool) -> None:
        self._previous, self._gpu_count = previous, gpu_count
        self._stopwatch, self._start_cpu_seconds = Stopwatch(), _get_cpu_seconds()
        self._peak_memory = previous.get("peak_memory_bytes", 0)
        self._energy = EnergyMeter(gpu_count, self._start_cpu_seconds) if track_energy else None
        self._energy_lock = threading.Lock()
        self._last_energy_times = 0.0, time.monotonic()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_periodically, daemon=True)
        self._thread.start()

    def sample_memory(self) -> None:
        self._peak_memory = max(self._peak_memory, get_memory_usage(psutil.Process()))

    def get_totals(self) -> ResourceUsage:
        wall_seconds = self._stopwatch.elapsed_seconds
        increments = {
            "wall_seconds": wall_seconds,
            "cpu_seconds": _get_cpu_seconds() - self._start_cpu_seconds,
            "gpu_seconds": wall_seconds * self._gpu_count,
        }
        totals = self._previous | {"peak_memory_bytes": self._peak_memory}
        if self._gpu_count:
            peak = max(totals.get("peak_gpu_memory_bytes", 0), torch.cuda.max_memory_reserved())
            totals["peak_gpu_memory_bytes"] = peak
        if self._energy:
            self._sample_energy(self._energy)
            increments |= {"energy_kwh": self._energy.energy_kwh, "co2_kg": self._energy.co2_kg}
            totals["energy_is_estimate"] = True
        return totals | {name: totals.get(name, 0) + value for name, value in increments.items()}

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()
        self._stopwatch.close()
        if self._energy:
            self._energy.close()

    def _sample_energy(self, meter: EnergyMeter) -> None:
        with self._energy_lock:
            last_active_time, last_time = self._last_energy_times
            active_time, now = self._stopwatch.elapsed_seconds, time.monotonic()
            self._last_energy_times = active_time, now
            active_fraction = min(1, (active_time - last_active_time) / (now - last_time))
            meter.sample_energy(_get_cpu_seconds(), active_fraction)

    def _sample_periodically(self) -> None:
        interval_seconds = 1.0
        while not self._stop_event.wait(interval_seconds):
            self.sample_memory()
            if self._energy:
                self._sample_energy(self._energy)
            interval_seconds = min(2 * interval_seconds, _MAX_SAMPLE_INTERVAL_SECONDS)


def get_memory_usage(root: psutil.Process) -> int:
    """Return the bytes that `root` and its descendants use. Shared memory is counted once."""
    total = 0
    for process in root, *root.children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def _get_cpu_seconds() -> float:
    root, total = psutil.Process(), 0.0
    for process in root, *root.children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # user and system, including reaped children
    return total
