"""A run's share of the energy, with a mock of codecarbon's tracker."""

import os
from types import SimpleNamespace

import pytest

from asyncrl.loggers import energy


class MockMachine:
    """Has two GPUs. The second is not the run's, and has a process."""

    def __init__(self, gpu_pids):
        self.cpu_seconds = 0
        self._total_energy, self._total_gpu_energy = SimpleNamespace(kWh=0), SimpleNamespace(kWh=0)
        gpus = [
            {"gpu_index": index, "compute_processes": [{"pid": pid} for pid in pids]}
            for index, pids in enumerate([gpu_pids, [-9]])
        ]
        devices = SimpleNamespace(get_gpu_details=lambda: gpus)
        self._hardware = [object(), SimpleNamespace(gpu_ids=[0], devices=devices)]

    def consume_energy(self, host_kwh, gpu_kwh, cpu_seconds):
        self._total_energy.kWh += host_kwh + gpu_kwh
        self._total_gpu_energy.kWh += gpu_kwh
        self.cpu_seconds += cpu_seconds

    def flush(self):
        return self._total_energy.kWh / 2


def create_meter(monkeypatch, gpu_count, gpu_pids=()):
    machine = MockMachine(gpu_pids)
    monkeypatch.setattr(energy, "_start_tracker", lambda _: machine)
    monkeypatch.setattr(energy, "_get_machine_cpu_seconds", lambda: machine.cpu_seconds)
    return machine, energy.EnergyMeter(gpu_count, run_cpu_seconds=0)


def test_cpu_run_is_charged_its_share_of_each_interval_and_no_gpu(monkeypatch):
    machine, meter = create_meter(monkeypatch, gpu_count=0)
    machine.consume_energy(host_kwh=8, gpu_kwh=100, cpu_seconds=40)  # four equal runs
    meter.sample_energy(run_cpu_seconds=10, active_fraction=1)
    assert (meter.energy_kwh, meter.co2_kg) == (2, 1)
    machine.consume_energy(host_kwh=3, gpu_kwh=100, cpu_seconds=10)  # alone
    meter.sample_energy(run_cpu_seconds=20, active_fraction=1)
    assert meter.energy_kwh == 5


@pytest.mark.parametrize("is_in_container", [False, True])
def test_gpu_is_divided_among_its_processes_and_suspension_is_free(is_in_container, monkeypatch):
    pids = [-1 if is_in_container else os.getpid(), -2, -3, -4]
    machine, meter = create_meter(monkeypatch, gpu_count=1, gpu_pids=pids)
    machine.consume_energy(host_kwh=8, gpu_kwh=100, cpu_seconds=40)
    meter.sample_energy(run_cpu_seconds=10, active_fraction=1)
    assert meter.energy_kwh == 2 + 25
    machine.consume_energy(host_kwh=8, gpu_kwh=100, cpu_seconds=40)
    meter.sample_energy(run_cpu_seconds=10, active_fraction=0)
    assert meter.energy_kwh == 2 + 25
