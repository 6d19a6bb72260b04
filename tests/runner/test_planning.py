"""The fallbacks and timings that select a run's device, backend and mode."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium
import pytest
import torch
from helpers import SMALL_OPTIONS, fit_small_run, read_log

import asyncrl
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.options import read_options
from asyncrl.results.sweep.grid import read_sweep, validate_trials
from asyncrl.runner import gpu_probe, planning, timing
from asyncrl.runner.gpu_probe import GpuProbe, GpuSharing
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.utils import gpu

MINIGRID, PONG = "MiniGrid-Empty-5x5-v0", "ALE/Pong-v5"
REANALYSIS_OPTIONS = {"algo": "muzero", "reanalysis_workers": 1}


@cache
def get_env(name):
    return resolve_env(name, {})


class FakeMachine:
    """Replaces the GPU's results. A result that is an exception is raised."""

    def __init__(self):
        self.sharing, self.mismatch = GpuSharing.FULL, None
        self.rates = {"cpu": 1, "cuda": 2, "cuda envs": 3}  # in 256 steps/s
        self.timed_configs, self.comparison_count = [], 0

    def plan_job(self, env="CartPole-v1", previous_backend=None, **options):
        resolved_env = get_env(env)
        if resolved_env.find_cuda_mismatch:
            resolved_env = replace(resolved_env, find_cuda_mismatch=self.find_mismatch)
        probe = GpuProbe(lambda: None)
        options = {"env": env} | options
        return planning.plan_job(options, resolved_env, 4, probe, set(), previous_backend)[0]

    def find_mismatch(self):
        self.comparison_count += 1
        return return_or_raise(self.mismatch)

    def measure_rate(self, config, *_):
        self.timed_configs.append(config)
        name = "cuda envs" if config.backend == "cuda" else config.device
        return 256 * return_or_raise(self.rates[name])


def return_or_raise(result):
    if isinstance(result, Exception):
        raise result
    return result


@pytest.fixture
def machine(fake_gpus, monkeypatch):
    pytest.importorskip("numba_cuda")
    machine = FakeMachine()
    monkeypatch.setattr(GpuProbe, "sharing", property(lambda _: machine.sharing))
    monkeypatch.setattr(
        GpuProbe, "_run_in_worker", lambda _, f: gpu_probe._call_with_short_errors(f)
    )
    monkeypatch.setattr(planning, "measure_steps_per_second", machine.measure_rate)
    return machine


def test_unusable_gpu_is_one_line_in_terminal_and_log_or_an_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "diagnose_missing_gpu", lambda: "the driver is old; update it")
    with pytest.raises(OptionError, match="--device cuda: the driver is old; update it"):
        fit_small_run(device="cuda")
    assert not list(Path().iterdir())
    assert fit_small_run(device="auto", steps=1).config.device == "cpu"
    for text in capsys.readouterr().out, read_log():
        assert text.count("Using the CPU: the driver is old; update it\n") == 1


def test_failed_first_operation_selects_cpu(machine, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "diagnose_first_operation", lambda: "no kernels")
    assert machine.plan_job("dmlab_like").config.backend == "native"
    assert machine.plan_job(device="cpu").config.device == "cpu"
    assert caplog.messages == ["Using the CPU: no kernels"]
    with pytest.raises(OptionError, match="--device cuda: no kernels"):
        machine.plan_job(device="cuda")


def test_machine_without_gpu_is_neither_probed_nor_timed(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert {machine.plan_job(env).config.device for env in ("CartPole-v1", PONG)} == {"cpu"}
    assert not (machine.timed_configs or machine.comparison_count or caplog.messages)


@pytest.mark.parametrize("env", [MINIGRID, PONG])
def test_missing_cuda_extra_selects_native_backend(env, machine, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    assert machine.plan_job(env, device="cuda", workers=2).config.backend == "native"
    assert not caplog.messages
    assert machine.plan_job(env, device="cuda").config.backend == "native"
    (message,) = caplog.messages
    assert message.endswith('pip install ".[cuda]"')


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("mismatch", "expected_backend", "expected_count", "expected_text"),
    [
        (None, "cuda", 1, ""),
        ("obs differs at step 3", "native", 1, "disagree (obs differs at step 3)"),
        (RuntimeError("libnvvm is missing\nmore"), "native", 2, "failed (libnvvm is missing)"),
    ],
)
def test_kernel_verdict_selects_backend_and_is_cached_unless_it_failed(
    backend, mismatch, expected_backend, expected_count, expected_text, machine, caplog
):
    machine.mismatch = mismatch
    for _ in range(2):
        config = machine.plan_job(MINIGRID, device="cuda", backend=backend).config
        assert config.backend == expected_backend
    assert machine.comparison_count == expected_count
    assert [expected_text in line for line in caplog.messages] == ([True] * 2 if mismatch else [])


def test_kernels_are_compared_again_for_other_settings_or_gpu(machine, fake_gpus):
    machine.plan_job(MINIGRID)
    machine.plan_job(MINIGRID, env_kwargs={"max_steps": 9})
    fake_gpus.uuid = "1"
    machine.plan_job(MINIGRID)
    assert machine.comparison_count == 3


@pytest.mark.parametrize(
    ("sharing", "options", "expected_mode", "expected_change"),
    [
        (GpuSharing.FULL, {}, "async", None),
        (GpuSharing.NO_IPC, {}, "serial", "--mode serial"),
        (GpuSharing.NO_IPC, {"mode": "sync", "workers": 3}, "serial", "--mode serial"),
        (GpuSharing.NO_IPC, {"env": MINIGRID, "learners": 2}, "sync", None),
        (GpuSharing.NO_IPC, {"mode": "serial"} | REANALYSIS_OPTIONS, "serial", None),
        (GpuSharing.NO_IPC, {"ray": "local"}, "async", "the CPU for inference on this Ray node"),
        (GpuSharing.NO_CONTEXT, {"env": MINIGRID}, "serial", None),
        (GpuSharing.NO_CONTEXT, {"env": MINIGRID, "mode": "async"}, "serial", "--mode serial"),
        (
            GpuSharing.NO_CONTEXT,
            REANALYSIS_OPTIONS,
            "serial",
            "--mode serial and --reanalysis-workers 0",
        ),
    ],
)
def test_processes_that_cannot_use_gpu_are_removed(
    sharing, options, expected_mode, expected_change, machine, caplog
):
    machine.sharing = sharing
    job = machine.plan_job(device="cuda", **options)
    assert job.config.mode == expected_mode
    assert caplog.messages == ([f"Using {expected_change}: {sharing}"] if expected_change else [])
    assert job.config.backend != "cuda" or machine.comparison_count
    if expected_change:
        assert not job.can_share_gpu
        assert not job.config.reanalysis_workers


@pytest.mark.parametrize(
    ("sharing", "env"), [(GpuSharing.NO_IPC, "CartPole-v1"), (GpuSharing.NO_CONTEXT, MINIGRID)]
)
def test_learners_that_cannot_use_gpu_are_rejected(sharing, env, machine):
    machine.sharing = sharing
    with pytest.raises(OptionError, match=r"--learners 2: .*; use --learners 1"):
        machine.plan_job(env, learners=2)


@pytest.mark.parametrize(("cpu_rate", "expected_device"), [(1, "cuda"), (5, "cpu")])
def test_faster_device_is_timed_once_per_configuration(cpu_rate, expected_device, machine, caplog):
    machine.rates["cpu"] = cpu_rate
    assert machine.plan_job().config.device == expected_device
    assert machine.plan_job(seed=1, lr=0.1, steps=10).config.device == expected_device
    assert [(c.device, c.mode) for c in machine.timed_configs] == [
        ("cuda", "async"),
        ("cpu", "sync"),
    ]
    assert caplog.messages == [
        "Timing --device cuda and cpu, once for this machine; the flag skips it",
        f"Using --device {expected_device}, the faster here "
        f"(cuda 2.0 minibatches/s, cpu {cpu_rate}.0 minibatches/s)",
        f"Using --device {expected_device}, the faster here (cached)",
    ]
    machine.plan_job(envs=512)
    assert len(machine.timed_configs) == 4


@pytest.mark.parametrize(("rate", "expected"), [(7, ("native", 128)), (9, ("cuda", 1024))])
def test_faster_emulator_is_selected_with_its_preset(rate, expected, machine):
    """The CUDA preset's minibatches are four times as large."""
    machine.rates["cuda envs"] = rate
    config = machine.plan_job(PONG).config
    assert (config.backend, config.envs) == expected
    assert config in machine.timed_configs


@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_resumed_run_keeps_its_emulator_without_timing(backend, machine):
    assert machine.plan_job(PONG, previous_backend=backend).config.backend == backend
    assert not machine.timed_configs


def test_unpicklable_env_is_not_timed(machine, caplog):
    lock = threading.Lock()
    env = resolve_env(lambda: lock and gymnasium.make("CartPole-v1"), {})
    job, _ = planning.plan_job({"env": "test", "mode": "serial"}, env, 4, GpuProbe(lambda: None))
    assert job.config.device == "cuda"
    assert not (machine.timed_configs or caplog.messages)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cuda"},
        {"hidden": (1024,)},
        {"learners": 2},
        {"env": "dmlab_like", "backend": "native"},
        {"env": MINIGRID},
        {"env": PONG, "backend": "native"},
        {"env": PONG, "backend": "cuda"},
        {"env": PONG, "workers": 2},
        {"env": PONG, "algo": "apex"},
    ],
)
def test_fixed_option_or_clear_winner_is_not_timed(options, machine):
    assert machine.plan_job(**options).config.device == "cuda"
    assert not machine.timed_configs


def test_mismatching_emulator_is_not_a_candidate(machine):
    machine.mismatch = "reward differs at step 1"
    assert machine.plan_job(PONG).config.backend == "native"
    assert not machine.timed_configs


@pytest.mark.parametrize(
    ("failing", "expected_device"),
    [(["cuda"], "cpu"), (["cpu"], "cuda"), (["cpu", "cuda"], "cuda")],
)
def test_failed_candidate_is_reported_and_not_cached(failing, expected_device, machine, caplog):
    machine.rates |= dict.fromkeys(failing, MemoryError())
    assert machine.plan_job().config.device == expected_device
    assert f"--device {failing[0]} failed in its timing: MemoryError" in caplog.messages
    machine.plan_job()
    assert len(machine.timed_configs) == 4


def test_timed_device_is_recorded_without_notices_of_slower_candidate(machine):
    machine.rates["cpu"], machine.sharing = 5, GpuSharing.NO_IPC
    fit_small_run(device="auto", steps=1)
    assert read_options("run/config.toml")["device"] == "cpu"
    assert "Using --device cpu, the faster here" in read_log()
    assert machine.plan_job().can_share_gpu


def test_sweep_validation_runs_nothing_on_gpu(machine, monkeypatch, empty_machine_cache):
    monkeypatch.setattr(gpu, "diagnose_first_operation", pytest.fail)
    Path("sweep.toml").write_text(f'[grid]\nenv = ["CartPole-v1", "{MINIGRID}"]')
    validate_trials(read_sweep(Path("sweep.toml"), Path("out"))[0], 2, is_remote=False)
    assert not (machine.timed_configs or list(empty_machine_cache.iterdir()))


def test_timing_trains_past_stop_conditions_and_replay_warmup(monkeypatch):
    monkeypatch.setattr(timing, "_WARMUP_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(timing, "_TIMED_SECONDS", 0)
    trainers, create_trainer = [], timing.create_trainer

    @contextmanager
    def record_trainer(*arguments):
        with create_trainer(*arguments) as trainer:
            trainers.append(trainer)
            yield trainer

    monkeypatch.setattr(timing, "create_trainer", record_trainer)
    options = {"env": "CartPole-v1", "algo": "apex", "device": "cpu", "mode": "serial"}
    options |= SMALL_OPTIONS | {"replay_warmup": 10**5, "steps": 1}
    config, topology, _ = resolve_config(options, get_env("CartPole-v1"), 1)
    assert timing.measure_steps_per_second(config, topology, get_env("CartPole-v1")) > 0
    assert trainers[0].learner.algorithm.version > 0
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("fake_gpus")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the cuda candidate must fail")
def test_real_timings_run_in_workers_and_survive_failed_candidate(monkeypatch):
    monkeypatch.setattr(GpuProbe, "sharing", GpuSharing.FULL)
    assert asyncrl.fit("CartPole-v1", run_dir="run", steps=1).config.device == "cpu"
    assert "--device cuda failed in its timing" in read_log()
    assert "--device cpu failed" not in read_log()


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_machine_cache")
@pytest.mark.parametrize(("env", "name"), [("CartPole-v1", "device"), (PONG, "backend")])
def test_both_candidates_run_on_real_gpu(env, name):
    pytest.importorskip("numba_cuda")
    config = asyncrl.fit(env, run_dir="run", steps=1).config
    assert f"Using --{name} {getattr(config, name)}, the faster here" in read_log()
