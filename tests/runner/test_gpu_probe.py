"""The probes of a GPU. Without one, they pass CPU tensors between real processes."""

import os
import signal
from functools import partial

import pytest

from asyncrl.errors import RunError
from asyncrl.runner import gpu_probe
from asyncrl.runner.gpu_probe import GpuProbe, GpuSharing
from asyncrl.utils import gpu


def create_probe(device="cpu"):
    return GpuProbe(lambda: None, device)


@pytest.fixture
def worker_calls(fake_gpus, monkeypatch):
    """Record the functions that the probe would run in a worker, and call them in this process."""
    calls = []
    monkeypatch.setattr(GpuProbe, "_run_in_worker", lambda _, f: calls.append(f) or f())
    return calls


def raise_runtime_error(*_):
    raise RuntimeError("CUDA error: invalid resource handle\nFor debugging consider passing...")


@pytest.mark.slow
@pytest.mark.usefixtures("fake_gpus")
def test_worker_writes_shared_tensor_and_its_failures_are_one_line():
    probe = create_probe()
    assert probe.sharing is GpuSharing.FULL
    assert probe.run_isolated(os.getpid) != os.getpid()
    with pytest.raises(RunError, match=r"^probe worker was killed by SIGKILL$"):
        probe.run_isolated(partial(signal.raise_signal, signal.SIGKILL))
    with pytest.raises(RunError, match=r"^division by zero$"):
        probe.run_isolated(lambda: 1 / 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_machine_cache")
def test_real_gpu_can_be_shared():
    assert create_probe("cuda").sharing is GpuSharing.FULL


@pytest.mark.usefixtures("worker_calls")
@pytest.mark.parametrize("method", ["dumps", "loads"])
def test_failure_to_export_or_import_tensor_means_no_ipc(method, monkeypatch):
    monkeypatch.setattr(gpu_probe.ForkingPickler, method, raise_runtime_error)
    assert create_probe().sharing is GpuSharing.NO_IPC


def test_sharing_is_cached_until_machine_state_changes(worker_calls, fake_gpus, monkeypatch):
    monkeypatch.setattr(gpu_probe.ForkingPickler, "dumps", raise_runtime_error)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(gpu, "_get_compute_mode", lambda: -1),
        lambda: monkeypatch.setattr(gpu, "_get_driver_cuda_version", lambda: (99, 0)),
        lambda: monkeypatch.setattr(gpu_probe.psutil, "boot_time", lambda: 1),
        lambda: monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True"),
        lambda: setattr(fake_gpus, "uuid", "1"),
    ]
    for expected_count, apply_change in enumerate(changes, 1):
        apply_change()
        assert create_probe().sharing is create_probe().sharing is GpuSharing.NO_IPC
        assert len(worker_calls) == expected_count


@pytest.mark.parametrize("is_exclusive", [False, True])
def test_without_second_context_functions_run_in_this_process(
    is_exclusive, fake_gpus, empty_machine_cache, monkeypatch, caplog
):
    def fail_to_start(*_):
        raise RunError("CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(GpuProbe, "_run_in_worker", fail_to_start)
    monkeypatch.setattr(gpu_probe.ForkingPickler, "dumps", lambda _: b"handle")
    monkeypatch.setattr(gpu, "_get_compute_mode", lambda: 3 if is_exclusive else 0)
    probe = create_probe()
    assert probe.sharing is GpuSharing.NO_CONTEXT
    assert probe.run_isolated(os.getpid) == os.getpid()
    with pytest.raises(RunError, match=r"^CUDA error: invalid resource handle$"):
        probe.run_isolated(raise_runtime_error)
    assert any(empty_machine_cache.glob("*.json")) == is_exclusive
    assert ("busy or unavailable" in caplog.text) != is_exclusive
