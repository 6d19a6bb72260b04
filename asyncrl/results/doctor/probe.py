"""Describes torch or its GPUs. It runs as a subprocess, because either may crash or hang."""

import sys
from pathlib import Path

import torch

from asyncrl.utils.torch_setup import has_native_bf16


def describe_torch() -> str:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return f"{torch.__version__}, {build}; the processor has {_format_bf16('cpu')}"


def describe_gpus(is_expected: bool) -> str:
    """Run a kernel on the default GPU, and describe all. Without a GPU, return an empty string.

    If `is_expected`, the kernel is attempted regardless, so that torch raises the cause.
    """
    if not (is_expected or torch.cuda.is_available()):
        return ""
    torch.ones(1, device="cuda").add(1).item()
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{g.name} (sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB)" for g in gpus]
    return ", ".join([*names, _format_bf16("cuda")])


def _format_bf16(device: str) -> str:
    return "bf16" if has_native_bf16(device) else "no bf16"


if __name__ == "__main__":
    result_file, subject = sys.argv[1:]
    is_gpu_expected = subject == "expected-gpu"
    Path(result_file).write_text(
        describe_torch() if subject == "torch" else describe_gpus(is_gpu_expected)
    )
