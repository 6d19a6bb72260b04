"""The diagnosis of a GPU that torch cannot use."""

from pathlib import Path

import pytest
import torch

from asyncrl.utils import gpu


@pytest.fixture
def nvidia_device(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu, "_WSL_DRIVER", tmp_path / "libcuda.so.1")
    Path("nvidia0").touch()
    return Path("nvidia0")


@pytest.mark.usefixtures("nvidia_device")
@pytest.mark.parametrize(
    ("torch_cuda_version", "driver_version", "expected"),
    [
        (None, 13000, "without CUDA; install a CUDA build"),
        ("13.2", 12040, "supports CUDA 12.4, and torch needs 13.2; update the driver"),
        ("13.2", 13000, "check nvidia-smi"),
        ("13.2", None, "check nvidia-smi"),
    ],
)
def test_missing_gpu_has_cause_and_remedy(
    torch_cuda_version, driver_version, expected, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda_version)
    monkeypatch.setattr(gpu, "_query_driver", lambda _: driver_version)
    assert expected in gpu.diagnose_missing_gpu()


def test_absent_or_hidden_gpu_has_no_diagnosis(nvidia_device, monkeypatch):
    for value, is_hidden in {"": True, "-1": True, "GPU-1a2b": False, "1,0": False}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert (gpu.diagnose_missing_gpu() is None) == is_hidden
    nvidia_device.rename("nvidiactl")
    assert gpu.diagnose_missing_gpu() is None
    Path("libcuda.so.1").touch()
    assert gpu.diagnose_missing_gpu()


@pytest.mark.parametrize(
    ("major", "minor", "expected"),
    [
        (6, 1, "no kernels for the Fake (sm_61), only for sm_75, sm_80, sm_90a; install"),
        (7, 0, "no kernels for the Fake (sm_70)"),
        (8, 9, "failed (CUDA error: out of memory); check with nvidia-smi"),
        (9, 0, "failed (CUDA error: out of memory)"),
    ],
)
def test_failed_first_operation_has_cause_and_remedy(
    major, minor, expected, fake_gpus, monkeypatch
):
    def raise_cuda_error():
        raise RuntimeError("CUDA error: out of memory\nFor debugging consider passing...")

    assert gpu.diagnose_first_operation() is None
    fake_gpus.major, fake_gpus.minor = major, minor
    monkeypatch.setattr(gpu, "_run_first_operation", raise_cuda_error)
    architectures = ["sm_75", "sm_80", "sm_90a", "compute_90"]
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert expected in gpu.diagnose_first_operation()


@pytest.mark.gpu
def test_real_gpu_is_usable_and_its_driver_answers():
    assert gpu.diagnose_first_operation() is None
    assert gpu._diagnose_capability() is None
    *_, driver_version, compute_mode = gpu.get_gpu_identity()
    assert driver_version >= (12, 0)
    assert compute_mode in (0, 3)  # default or exclusive-process
