"""The channels that pass env group indices between rollout workers and the inference worker."""

import multiprocessing
import os
import select
from array import array
from contextlib import suppress
from functools import cached_property
from queue import Empty

from faster_fifo import Queue

from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS

_QUEUE_BYTES_PER_GROUP = 64  # a group has at most one pending request
_PIPE_BYTES = 1 << 16

type InferenceRequest = tuple[int, bool]
"""A group that has stepped, and whether its envs are the same as at its previous request."""


class InferenceRequestQueue:
    """From all rollout workers to the inference worker.

    The queue deadlocks if its reader is killed, or if a writer is killed while it holds the lock.
    """

    def __init__(self, group_count: int) -> None:
        self._queue = Queue(max_size_bytes=_QUEUE_BYTES_PER_GROUP * (group_count + 1))

    def put(self, group: int, is_continuation: bool) -> None:
        self._queue.put((group, is_continuation))

    def get_all(self, timeout_seconds: float) -> list[InferenceRequest]:
        with suppress(Empty):
            return self._queue.get_many(timeout=timeout_seconds)
        return []

    def is_empty(self) -> bool:
        return self._queue.empty()


class ActionReadyPipe:
    """From the inference worker to one rollout worker.

    It is a pipe because killing a process that waits on a queue would deadlock the writer.
    """

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def put(self, group: int) -> None:
        os.write(self._writer.fileno(), array("i", [group]))

    def get_all(self) -> array[int]:
        is_readable = self._poller.poll(POLL_TIMEOUT_SECONDS * 1000)
        return array("i", os.read(self._reader.fileno(), _PIPE_BYTES) if is_readable else b"")

    def clear(self) -> None:
        while self._reader.poll():
            os.read(self._reader.fileno(), _PIPE_BYTES)

    @cached_property
    def _poller(self) -> select.poll:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        return poller
