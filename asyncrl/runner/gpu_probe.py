"""Tests what works on this machine's GPU, in workers where possible, and caches the results."""

import importlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from enum import StrEnum
from functools import cached_property, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil
import torch
import torch.multiprocessing  # registers the pickling of tensors by reference

from asyncrl.config import RunConfig
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.process import WorkerFinished
from asyncrl.parallel.supervisor import Abort, Supervisor
from asyncrl.utils.gpu import get_gpu_identity, is_exclusive_mode
from asyncrl.utils.machine_cache import load_or_compute
from asyncrl.utils.tensors import synchronize_device
from asyncrl.utils.text import get_first_line

_TIMEOUT_SECONDS = 900.0  # of one worker, which may have to compile the Atari emulator twice

log = logging.getLogger("asyncrl")


class GpuSharing(StrEnum):
    """What a second process can do with the GPU. Each value is a clause for messages."""

    FULL = "processes can share GPU memory"
    NO_IPC = "processes cannot share GPU memory (no CUDA IPC, as on WSL2)"
    NO_CONTEXT = "a second process cannot use the GPU (as in exclusive-process mode)"


class GpuProbe:
    """Runs capability checks of the GPU on which this process has a context.

    Args:
        check_interrupt: Called while a worker runs. It may raise to stop the worker.
        device: The device to probe.
    """

    def __init__(self, check_interrupt: Callable[[], None], device: str = "cuda") -> None:
        self._check_interrupt, self._device = check_interrupt, torch.device(device)

    @cached_property
    def sharing(self) -> GpuSharing:
        """Cached until a reboot, or a change of host name, compute mode or CUDA variables."""
        prefixes = "CUDA_", "PYTORCH_"
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        key = get_gpu_identity(), os.uname().nodename, psutil.boot_time(), variables
        try:
            return GpuSharing(load_or_compute("sharing", key, self._probe_sharing))
        except RunError as error:  # not cached, because the GPU may only be full
            log.warning("A second process failed to use the GPU: %s", error)
            return GpuSharing.NO_CONTEXT

    def diagnose_cuda_envs(self, config: RunConfig, env: ResolvedEnv) -> str | None:
        """Return why the CUDA kernels of `env` cannot replace its CPU kernels, if they cannot."""
        if not (find_mismatch := env.find_cuda_mismatch):
            return None
        try:
            importlib.import_module("numba_cuda")
            importlib.import_module("numba.cuda")
        except Exception as error:  # an incompatible NumPy raises `AttributeError`
            return f'numba-cuda cannot be imported ({get_first_line(error)}); pip install ".[cuda]"'

        def compare_kernels() -> str:
            return self.run_isolated(find_mismatch) or ""

        try:
            key = get_gpu_identity(), config.env, config.env_kwargs
            mismatch = load_or_compute("kernels", key, compare_kernels)
        except RunError as error:
            return f"the env's CUDA kernels failed ({error}); --backend native skips this check"
        return f"the env's CUDA and CPU kernels disagree ({mismatch})" if mismatch else None

    def run_isolated[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in a worker, so that a fault cannot corrupt this process's context.

        If a second process cannot use the GPU, this process calls it.

        Raises:
            RunError: With a message of one line, if the call fails in any way.
        """
        if self.sharing is GpuSharing.NO_CONTEXT:
            return _call_with_short_errors(function)
        return self._run_in_worker(function)

    def _probe_sharing(self) -> str:
        """Pass a tensor to a worker, and check that its write arrives."""
        tensor = torch.zeros(1, device=self._device)
        synchronize_device(self._device)
        try:
            handle = bytes(ForkingPickler.dumps(tensor))
        except RuntimeError:
            handle = None
        try:
            self._run_in_worker(partial(_write_shared_tensor, handle, self._device))
        except RunError:
            if is_exclusive_mode():  # the probe is still needed, because MPS allows more contexts
                return GpuSharing.NO_CONTEXT
            raise
        return GpuSharing.FULL if tensor.item() else GpuSharing.NO_IPC

    def _run_in_worker(self, function: Callable[[], Any]) -> Any:
        pickled = _call_with_short_errors(partial(PickledCallable, function))
        messages: list[object] = []
        with closing(Supervisor(messages.append, _TIMEOUT_SECONDS, self._check_interrupt)) as root:
            abort = Abort("{name} {cause}")
            root.start_worker("probe worker", _call_with_short_errors, pickled, on_failure=abort)
            while root.worker_names:
                time.sleep(POLL_TIMEOUT_SECONDS)
                root.poll_workers()
        return next(message.result for message in messages if isinstance(message, WorkerFinished))


def _call_with_short_errors[Result](function: Callable[[], Result]) -> Result:
    try:
        return function()
    except Exception as error:
        lines = str(error).strip().splitlines()  # a worker's traceback ends in its cause
        summary = lines[-1] if isinstance(error, RunError) and lines else get_first_line(error)
        raise RunError(summary) from None


def _write_shared_tensor(handle: bytes | None, device: torch.device) -> None:
    """Raise if this process cannot use `device`. Otherwise try to write 1 to the shared tensor."""
    one = torch.ones(1, device=device)
    if handle:
        with suppress(RuntimeError):
            ForkingPickler.loads(handle).copy_(one)
            synchronize_device(device)
