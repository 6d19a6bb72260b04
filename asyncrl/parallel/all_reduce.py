"""Process groups for data-parallel learners: shared memory, or `torch.distributed`.

A rendezvous is created in the root process and passed to each rank, which calls `join`.
"""

import multiprocessing
import os
import select
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, distributed

from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, worker_context
from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.spec import Field

_SEGMENT_BYTES = 1 << 20  # reduced at a time; this much is still in cache when it is read
_SPIN_SECONDS = 0.002  # most waits are shorter than waking a sleeping process

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_RENDEZVOUS_PREFIX = ".learners-"
_COLLECTIVE_TIMEOUT = timedelta(days=20)  # the supervisor detects hangs; torch has 31 bits of ms
_ERROR_DELAY_SECONDS = 5.0


class SingleProcessGroup:
    rank, world_size = 0, 1

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor


class SharedMemoryRendezvous:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        # One segment for each rank's input, and one for the result.
        self.memory = SharedArrays({"bytes": Field((_SEGMENT_BYTES,), "uint8")}, world_size + 1)
        self.barrier_pipes = [multiprocessing.Pipe(duplex=False) for _ in range(world_size)]

    def join(self, rank: int, check_interrupt: Callable[[], None]) -> SharedMemoryProcessGroup:
        """`check_interrupt` is called while waiting for other ranks, and may raise to abort."""
        return SharedMemoryProcessGroup(self, rank, check_interrupt)

    def reset(self) -> None:
        """Discard the state of an aborted all-reduce. All ranks must be paused."""
        for reader, _ in self.barrier_pipes:
            while reader.poll():
                os.read(reader.fileno(), self.world_size)


class SharedMemoryProcessGroup:
    """Each rank reduces one slice of all ranks' tensors, so all get bit-identical sums."""

    def __init__(
        self, rendezvous: SharedMemoryRendezvous, rank: int, check_interrupt: Callable[[], None]
    ) -> None:
        self.rank, self.world_size = rank, rendezvous.world_size
        self._rendezvous, self._check_interrupt = rendezvous, check_interrupt
        pipes = rendezvous.barrier_pipes
        self._reader = pipes[rank][0].fileno()
        self._writers = [writer.fileno() for i, (_, writer) in enumerate(pipes) if i != rank]
        self._poller = select.poll()
        self._poller.register(self._reader, select.POLLIN)
        self._send_heartbeat = worker_context.get().send_heartbeat
        self._get_views = cache(self._create_views)

    def sum(self, tensor: Tensor) -> Tensor:
        self._send_heartbeat()
        if self.world_size == 1:
            return tensor
        flat = tensor.view(-1)
        is_large = flat.nbytes > _SEGMENT_BYTES
        for segment in flat.split(_SEGMENT_BYTES // flat.itemsize) if is_large else [flat]:
            local, input_slices, total_slice, total = self._get_views(segment.dtype, len(segment))
            local.copy_(segment)
            self._wait_at_barrier()
            torch.sum(input_slices, 0, out=total_slice)
            self._wait_at_barrier()
            segment.copy_(total)
        return tensor

    def _create_views(self, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
        rows = torch.from_numpy(self._rendezvous.memory.arrays["bytes"]).view(dtype)[:, :count]
        slices = rows.tensor_split(self.world_size, 1)[self.rank]
        return rows[self.rank], slices[:-1], slices[-1], rows[-1]

    def _wait_at_barrier(self) -> None:
        for writer in self._writers:
            os.write(writer, b".")
        missing_count, start = len(self._writers), time.perf_counter()
        while missing_count:
            is_spinning = time.perf_counter() - start < _SPIN_SECONDS
            if self._poller.poll(0 if is_spinning else POLL_TIMEOUT_SECONDS * 1000):
                missing_count -= len(os.read(self._reader, missing_count))
            elif is_spinning:
                os.sched_yield()
            else:
                self._send_heartbeat()
                self._check_interrupt()


class DistributedRendezvous:
    """Uses a file in `run_directory`, because torch's TCP store would listen on every interface."""

    def __init__(self, world_size: int, device: str, run_directory: str | None) -> None:
        self.world_size, self._uses_gpus = world_size, device == "cuda"
        for stale in Path(run_directory).glob(f"{_RENDEZVOUS_PREFIX}*") if run_directory else []:
            shutil.rmtree(stale, ignore_errors=True)  # left by a killed run
        self._directory = tempfile.mkdtemp(prefix=_RENDEZVOUS_PREFIX, dir=run_directory)

    def join(self, rank: int, check_interrupt: Callable[[], None]) -> DistributedProcessGroup:
        """Call it before the process uses CUDA. These all-reduces cannot be interrupted."""
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
        if self._uses_gpus:  # the learner and its workers then see only this rank's GPU
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank] if visible else str(rank)
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if self._uses_gpus else "gloo",
            store=distributed.FileStore(f"{self._directory}/store", self.world_size),
            rank=rank,
            world_size=self.world_size,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        return DistributedProcessGroup(rank, self.world_size)

    def reset(self) -> None:
        pass

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)


class DistributedProcessGroup:
    """NCCL for CUDA tensors, and gloo for CPU tensors."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._send_heartbeat = worker_context.get().send_heartbeat

    def sum(self, tensor: Tensor) -> Tensor:
        self._send_heartbeat()
        if tensor.is_cuda:  # only queued, so it can be part of a CUDA graph
            distributed.all_reduce(tensor)
            return tensor
        work = distributed.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            with suppress(RuntimeError):  # a timeout, or a failure that is raised again below
                work.wait(timedelta(seconds=POLL_TIMEOUT_SECONDS))
            self._send_heartbeat()
        try:
            work.wait()
        except RuntimeError:  # another rank failed; wait so that its failure is reported first
            deadline = time.monotonic() + _ERROR_DELAY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(POLL_TIMEOUT_SECONDS)
                self._send_heartbeat()
            raise
        return tensor


type Rendezvous = SharedMemoryRendezvous | DistributedRendezvous
