import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from asyncrl.runner import runner
from asyncrl.utils import gpu

# A shell makes background jobs ignore SIGINT, and the tests' subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return request.param


@pytest.fixture
def fake_gpus(monkeypatch, empty_machine_cache):
    """Answer the CUDA queries as four GPUs would, and return their mutable properties."""
    properties = SimpleNamespace(name="Fake", uuid="0", multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(gpu, "_run_first_operation", lambda: None)
    return properties


@pytest.fixture
def empty_machine_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("machine_cache")
    monkeypatch.setenv("ASYNCRL_CACHE_DIR", str(directory))
    return directory


@pytest.fixture
def short_log_interval(monkeypatch):
    monkeypatch.setattr(runner, "_LOG_INTERVAL_SECONDS", 0.05)


@pytest.fixture(autouse=True, scope="session")
def _isolate_machine_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ASYNCRL_CACHE_DIR", str(tmp_path_factory.mktemp("machine_cache")))
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Give each test an empty working directory, offline wandb and a fixed torch seed."""
    monkeypatch.chdir(tmp_path)
    paths = [Path(__file__).parent, Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))  # for subprocesses
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for category in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{category}_DIR", str(tmp_path.parent / "wandb"))
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # a test may have configured its process like a worker
    torch.set_num_threads(1)
