"""Whether torch can use this machine's GPU, and what identifies that GPU."""

import ctypes
import logging
import os
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from asyncrl.errors import OptionError
from asyncrl.utils.text import get_first_line

_DEVICE_DIRECTORY = Path("/dev")
_WSL_DRIVER = Path("/usr/lib/wsl/lib/libcuda.so.1")  # WSL2 has no /dev/nvidia0
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_COMPUTE_MODE_ATTRIBUTE, _EXCLUSIVE_PROCESS_MODE = 20, 3  # from cuda.h
_TORCH_BUILDS_URL = "https://pytorch.org/get-started/locally"

log = logging.getLogger("asyncrl")


def select_device(requested: str | None) -> str:
    """Return `cuda` if `requested` allows it and the GPU works. Report a GPU that does not."""
    if requested == "cpu":
        return "cpu"
    is_available = is_cuda_available()
    problem = diagnose_first_operation() if is_available else diagnose_missing_gpu()
    if is_available and not problem:
        return "cuda"
    if requested == "cuda":
        raise OptionError(f"--device cuda: {problem or 'torch finds no GPU'}")
    if problem:
        log.warning("Using the CPU: %s", problem)
    return "cpu"


def is_cuda_available() -> bool:
    """Like `torch.cuda.is_available`, without the warnings that `diagnose_missing_gpu` replaces."""
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.is_available()


def diagnose_missing_gpu() -> str | None:
    """Return why torch finds no GPU and the remedy, or None if there is none or it is hidden."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    is_hidden = not (first_visible[:1].isdigit() or first_visible.startswith(("GPU-", "MIG-")))
    if is_hidden or not (any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or _WSL_DRIVER.exists()):
        return None
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} is a build without CUDA; "
            f"install a CUDA build from {_TORCH_BUILDS_URL}"
        )
    driver_version = _get_driver_cuda_version()
    if driver_version and driver_version[0] < int(torch.version.cuda.partition(".")[0]):
        major, minor = driver_version
        return (
            f"the NVIDIA driver supports CUDA {major}.{minor}, and torch needs "
            f"{torch.version.cuda}; update the driver, or install a build for CUDA {major} from "
            f"{_TORCH_BUILDS_URL}"
        )
    return (
        "torch cannot initialize the NVIDIA driver; check nvidia-smi, CUDA_VISIBLE_DEVICES and, "
        "in a container, its --gpus option"
    )


def diagnose_first_operation() -> str | None:
    """Create a CUDA context and run a kernel. If that fails, return why and the remedy."""
    with warnings.catch_warnings(action="ignore"):  # torch's is many lines
        try:
            _run_first_operation()
        except Exception as error:  # not all of torch's are a `RuntimeError`
            return _diagnose_capability() or (
                f"a first CUDA operation failed ({get_first_line(error)}); check with nvidia-smi "
                "that no other process has filled or reserved the GPU"
            )
    return None


def get_gpu_identity() -> list[object]:
    """Return the values that identify the current GPU, its driver and its compute mode."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    driver = _DRIVER_VERSION_FILE.read_text() if _DRIVER_VERSION_FILE.exists() else ""
    wsl_driver_time = _WSL_DRIVER.stat().st_mtime if _WSL_DRIVER.exists() else None
    device = properties.name, str(properties.uuid), properties.multi_processor_count
    return [*device, driver, wsl_driver_time, _get_driver_cuda_version(), _get_compute_mode()]


def is_exclusive_mode() -> bool:
    return _get_compute_mode() == _EXCLUSIVE_PROCESS_MODE


def _run_first_operation() -> None:
    torch.ones(2, device="cuda").sum().item()


def _diagnose_capability() -> str | None:
    """Compiled kernels run on later minor versions of their compute capability, and no others."""
    with suppress(Exception):  # the driver may reject every call
        major, minor = torch.cuda.get_device_capability()
        architectures = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        compatible = {f"sm_{major}{earlier_minor}" for earlier_minor in range(minor + 1)}
        if not compatible & {name.rstrip("af") for name in architectures}:
            return (
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
                f"(sm_{major}{minor}), only for {', '.join(architectures)}; "
                f"install a build that has them from {_TORCH_BUILDS_URL}"
            )
    return None


def _get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the latest major and minor CUDA version that the driver supports."""
    version = _query_driver("cuDriverGetVersion")
    return (version // 1000, version % 1000 // 10) if version else None


def _get_compute_mode() -> int | None:
    return _query_driver(
        "cuDeviceGetAttribute", _COMPUTE_MODE_ATTRIBUTE, torch.cuda.current_device()
    )


def _query_driver(function_name: str, *arguments: int) -> int | None:
    """Return the first parameter, an integer output, of a driver function; None if it fails."""
    result = ctypes.c_int()
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1")[function_name](ctypes.byref(result), *arguments) == 0:
            return result.value
    return None
