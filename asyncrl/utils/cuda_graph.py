"""CUDA graphs, which replay all of a function's kernels with one launch."""

import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_WARMUP_CALLS = 2  # libraries select algorithms and allocate workspaces on the first calls
_SYNC_WARNING = "called a synchronizing CUDA operation"  # from torch's sync debug mode

log = logging.getLogger("asyncrl")


class CudaGraphFunction[Result: Tensor | None]:
    """Runs a function of tensors as a CUDA graph, with one graph per set of argument shapes.

    The function may use other tensors if their addresses are constant. Every call executes it
    exactly once. It runs eagerly on the CPU, and if a warm-up call shows that it synchronizes with
    the GPU: its capture would fail, and leave the allocator and the generator in an invalid state.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self._function, self._device = function, device
        self._call_counts: Counter[tuple] = Counter()
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor], Result]] = {}
        self._stale_graphs = self._graphs.copy()
        self._synchronizes = False
        if device.type == "cuda":
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, *arguments: Tensor) -> Result:
        if self._device.type != "cuda":
            return self._function(*arguments)
        if self._synchronizes:
            return self._function(*(argument.to(self._device) for argument in arguments))
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._graphs:
            inputs = [argument.to(self._device, copy=True) for argument in arguments]
            self._call_counts[shapes] += 1
            with self._use_capture_stream():
                if self._call_counts[shapes] < _WARMUP_CALLS:  # initialization may synchronize
                    return self._function(*inputs)
                if self._call_counts[shapes] == _WARMUP_CALLS:
                    return self._run_with_sync_detection(inputs)
                graph = torch.cuda.CUDAGraph()
                self._graphs[shapes] = graph, inputs, self._capture(graph, inputs)
        graph, inputs, output = self._graphs[shapes]
        for static_input, argument in zip(inputs, arguments, strict=True):
            static_input.copy_(argument, non_blocking=True)
        graph.replay()
        return output if output is None else output.clone()  # type: ignore[return-value]

    def recapture(self) -> None:
        """Discard the graphs. Call it when Python values that the function reads have changed."""
        self._stale_graphs = self._graphs or self._stale_graphs  # a pool needs a live graph
        self._graphs = {}

    def _run_with_sync_detection(self, inputs: list[Tensor]) -> Result:
        """Run the function eagerly, and disable capture if it synchronizes."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="ignore") as syncs:
            warnings.filterwarnings("always", _SYNC_WARNING)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        if syncs:
            self._synchronizes = True
            _log_eager_fallback(f"{syncs[0].filename}:{syncs[0].lineno}")
        return result

    def _capture(self, graph: torch.cuda.CUDAGraph, inputs: list[Tensor]) -> Result:
        with _pause_garbage_collection():  # destroying another graph would invalidate the capture
            # In the default mode, so would any CUDA call by NCCL's watchdog thread.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                return self._function(*inputs)
            finally:
                graph.capture_end()

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and warm-up must use the stream that is."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()


@cache  # inference, the update and each member of a population may all call the same module
def _log_eager_fallback(location: str) -> None:
    log.warning(f"Running without a CUDA graph, which is slower: {location} waits for the GPU")


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
