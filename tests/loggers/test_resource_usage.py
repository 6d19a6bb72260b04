import json
from pathlib import Path

from helpers import fit_small_run
from toy_envs import CounterEnv


def test_cost_includes_workers_and_accumulates_over_sessions():
    class AllocatingEnv(CounterEnv):
        def step(self, action):
            if not hasattr(AllocatingEnv, "allocation"):
                AllocatingEnv.allocation = b"x" * 300_000_000
            return super().step(action)

    baseline = fit_small_run(CounterEnv, run_dir="baseline", steps=32).cost
    first = fit_small_run(AllocatingEnv, mode="async", steps=32).cost
    assert first["peak_memory_bytes"] > baseline["peak_memory_bytes"] + 300e6
    assert first["cpu_seconds"] > 0.3  # a worker's imports
    fit_small_run(AllocatingEnv, steps=32, energy=True)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["stopped_by"], summary["steps"], summary["gpu_seconds"]) == ("steps", 32, 0)
    assert summary["cpu_seconds"] > first["cpu_seconds"]
    assert summary["wall_seconds"] > first["wall_seconds"]
    assert summary["peak_memory_bytes"] >= first["peak_memory_bytes"]
    assert 0 < summary["co2_kg"] < summary["energy_kwh"]
    assert summary["energy_is_estimate"]
