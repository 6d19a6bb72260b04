"""Measures the busy time of consecutive stages, without waiting for the GPU between them."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch


class StageTimer:
    """Attributes the time from each `start_stage` to the next, or to `stop`, to that stage.

    With `use_cuda_events`, the timestamps are taken when the GPU reaches them in the current
    stream. A stage then includes its kernels, and any time that the GPU waited for their launch.
    """

    def __init__(self, use_cuda_events: bool) -> None:
        self.busy_seconds: dict[str, float] = defaultdict(float)
        self._use_cuda_events = use_cuda_events
        self._timestamps: list[tuple[str, Any]] = []

    def start_stage(self, stage: str) -> None:
        timestamp = _record_event() if self._use_cuda_events else time.perf_counter()
        self._timestamps.append((stage, timestamp))

    def stop(self) -> None:
        """End the current stage, wait for its kernels, and update `busy_seconds`."""
        self.start_stage("")
        if self._use_cuda_events:
            self._timestamps[-1][1].synchronize()
        for (stage, start), (_, end) in pairwise(self._timestamps):
            seconds = start.elapsed_time(end) / 1000 if self._use_cuda_events else end - start
            self.busy_seconds[stage] += seconds
        self._timestamps.clear()


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
