import pytest
import torch

from asyncrl.results.doctor.machine import check_driver, check_gpu


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 580.1, H100, Default", ("passed", "580.1, H100, Default compute mode")),
        ("echo No devices; exit 6", ("skipped", "nvidia-smi failed: No devices")),
    ],
)
def test_driver_is_read_from_nvidia_smi(tmp_path, monkeypatch, script, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = check_driver(60)
    assert (result.status, result.detail) == expected


def test_hidden_gpu_is_skipped(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_gpu(has_driver=True, timeout_seconds=60).status == "skipped"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("has_driver", "expected_status"), [(True, "failed"), (False, "skipped")])
def test_unusable_gpu_fails_only_if_driver_has_one(monkeypatch, has_driver, expected_status):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert check_gpu(has_driver, 120).status == expected_status


@pytest.mark.gpu
def test_gpu_is_named():
    result = check_gpu(has_driver=True, timeout_seconds=120)
    assert result.status == "passed", result.output
    assert torch.cuda.get_device_name() in result.detail
