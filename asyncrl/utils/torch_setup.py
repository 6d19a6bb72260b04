"""Per-process torch settings."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from asyncrl.utils.global_random import preserve_global_generators

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_CUDA_OPERATORS: list[Any] = [cuda.matmul, *attrgetter("conv", "rnn")(cudnn)]
_CPU_OPERATORS: list[Any] = [*attrgetter("matmul", "conv", "rnn")(mkldnn)]


def has_native_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def configure_torch(thread_count: int, seed: int, precision: str) -> None:
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    # Torch has two sets of precision settings, and raises in some calls unless they agree.
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = uses_tf32 = precision == "bf16"
    for operator in _CUDA_OPERATORS:
        operator.fp32_precision = "tf32" if uses_tf32 else "ieee"
    for operator in _CPU_OPERATORS:
        operator.fp32_precision = "ieee"
    if platform.libc_ver()[0] == "glibc":
        # By default, large tensors are unmapped when freed and page-fault again in each update.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Isolate a block from the caller's process-wide state. It also works as a decorator.

    The block runs with torch's default dtype, device and autograd mode, and without autocast. On
    exit, the caller's torch settings and torch, NumPy and `random` generators are restored.
    """
    with ExitStack() as stack:
        stack.enter_context(preserve_global_generators())
        _preserve_cuda_generators(stack)
        _preserve_fp32_precision(stack)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)  # it has no getter
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))  # also enables gradients
        if torch.get_default_device().type != "cpu":  # a device context slows every operation
            stack.enter_context(torch.device("cpu"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _preserve_cuda_generators(stack: ExitStack) -> None:
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:  # reading the state would initialize CUDA; so far it is only `torch.manual_seed`'s seed
        stack.callback(torch.cuda.manual_seed_all, torch.initial_seed())


def _preserve_fp32_precision(stack: ExitStack) -> None:
    """The older settings overwrite the per-operator ones, so they are restored first."""
    for operator in *_CUDA_OPERATORS, *_CPU_OPERATORS:
        stack.callback(_restore_operator_precision, operator, operator.fp32_precision)
    # The older getters raise if they disagree with a per-operator setting.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)


def _restore_operator_precision(operator: Any, precision: str) -> None:
    operator.fp32_precision = "none"  # inherits from its backend, which the getter does not reveal
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
