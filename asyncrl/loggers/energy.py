"""Estimates a run's share of the machine's energy, which codecarbon measures."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class _Counters(NamedTuple):
    """Cumulative readings."""

    host_kwh: float  # CPUs and memory
    gpu_kwh: float
    machine_cpu_seconds: float
    run_cpu_seconds: float


class EnergyMeter:
    """Divides the energy of each interval between samples among the processes that were running.

    The hardware has no counter per process. CPUs and memory are divided by CPU time, and the run's
    GPUs by the number of processes on them.
    """

    def __init__(self, gpu_count: int, run_cpu_seconds: float) -> None:
        self._gpu_count, self._tracker = gpu_count, _start_tracker(gpu_count)
        self._last = _Counters(0, 0, _get_machine_cpu_seconds(), run_cpu_seconds)
        self.energy_kwh = self.co2_kg = 0.0

    def sample_energy(self, run_cpu_seconds: float, active_fraction: float) -> None:
        """Add the run's share of the interval since the previous sample to the totals.

        Args:
            run_cpu_seconds: The cumulative CPU time of the run's processes.
            active_fraction: The fraction of the interval in which the run was not suspended.
        """
        tracker = self._tracker
        machine_co2_kg, machine_kwh = tracker.flush() or 0.0, tracker._total_energy.kWh
        gpu_kwh, machine_cpu_seconds = tracker._total_gpu_energy.kWh, _get_machine_cpu_seconds()
        now = _Counters(machine_kwh - gpu_kwh, gpu_kwh, machine_cpu_seconds, run_cpu_seconds)
        delta = _Counters(*(new - old for new, old in zip(now, self._last, strict=True)))
        self._last = now
        if delta.run_cpu_seconds > 0:
            busy_seconds = max(delta.machine_cpu_seconds, delta.run_cpu_seconds)
            self.energy_kwh += float(delta.host_kwh) * delta.run_cpu_seconds / busy_seconds
        if self._gpu_count:
            self.energy_kwh += float(delta.gpu_kwh) * self._get_gpu_share() * active_fraction
        if machine_kwh:
            self.co2_kg = self.energy_kwh * float(machine_co2_kg / machine_kwh)

    def close(self) -> None:
        self._tracker.stop()

    def _get_gpu_share(self) -> float:
        pids = {
            process["pid"]
            for hardware in self._tracker._hardware
            if hasattr(hardware, "gpu_ids")
            for gpu in hardware.devices.get_gpu_details()
            if gpu["gpu_index"] in hardware.gpu_ids
            for process in gpu["compute_processes"]
        }
        root = psutil.Process()
        run_pids = {process.pid for process in (root, *root.children(recursive=True))}
        # In a container, the driver reports the host's process ids.
        run_process_count = len(pids & run_pids) or max(1, sum(map(_has_opened_cuda, run_pids)))
        return run_process_count / max(len(pids), run_process_count)


def _has_opened_cuda(pid: int) -> bool:
    with suppress(OSError):
        paths = Path(f"/proc/{pid}/fd").iterdir()
        return any(os.path.realpath(path) == "/dev/nvidia-uvm" for path in paths)
    return False


def _get_machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _start_tracker(gpu_count: int) -> Any:
    from codecarbon import OfflineEmissionsTracker  # the online one queries geolocation servers

    logging.getLogger("codecarbon").disabled = True
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = (visible_devices.split(",") if visible_devices else [*range(gpu_count)])[:gpu_count]
    tracker = OfflineEmissionsTracker(
        output_methods=[], tracking_mode="machine", gpu_ids=gpu_ids, allow_multiple_runs=True
    )
    tracker.start()
    return tracker
