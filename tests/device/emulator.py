"""A GPU emulated on the CPU, on which unmodified code runs with `device="cuda"`.

A device tensor is a CPU tensor with a marked storage, which Python code sees as a CUDA tensor. So
the code takes its GPU branches, with real values and a real backward pass. As on a GPU:

- An operation on both host and device tensors raises.
- A synchronization raises during a capture, and warns in sync debug mode.
- A graph replays the captured operators on the captured addresses, without the Python code.

Streams, other processes and the numerics of CUDA kernels are not emulated.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from device import operators
from device.operators import OperatorRecorder, SyncDetector, list_tensors
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.utils.tensors import as_tensors
from asyncrl.utils.torch_private import fused_lstm_cell

_MEMORY_BYTES = 80 << 30
_DEVICE_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_METADATA_FUNCTIONS = {"__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type"}
_CONVERSIONS = {"to", "cpu", "cuda", "tensor", "as_tensor", "asarray", "new_tensor"}
_COPIES = {"copy_", "_foreach_copy_"}
_INTERNAL_PATHS = str(Path(torch.__file__).parent), __file__[:-1], operators.__file__[:-1]


class MixedDeviceError(RuntimeError):
    pass


class CaptureError(RuntimeError):
    pass


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_emulated_cuda")


def mark_on_device(tree):
    for tensor in list_tensors(tree):
        tensor.untyped_storage().is_emulated_cuda = True
    return tree


class EmulatedGpu(TorchFunctionMode):
    """Tracks each tensor's device through all torch functions.

    Attributes:
        is_device_call: Whether the torch function in progress would launch CUDA kernels.
    """

    def __init__(self):
        super().__init__()
        self.is_device_call = self.is_capturing = False
        self._sync_debug_mode, self._sync_detector = 0, ExitStack()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            if attribute in _DEVICE_PROPERTIES and is_on_device(args[0]):
                return _DEVICE_PROPERTIES[attribute]
        if name == "__get__" or name in _METADATA_FUNCTIONS:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if name in _CONVERSIONS:
            return self._convert_tensor(function, args, kwargs)
        inputs = args[:1] if name == "__deepcopy__" else list_tensors((args, kwargs))
        locations = set(map(is_on_device, inputs))
        if kwargs.get("device") is not None:
            locations, kwargs["device"] = {_is_cuda(kwargs["device"])}, "cpu"
        if True not in locations:
            return function(*args, **kwargs)
        if name in _COPIES and False in locations:
            self._report_transfer(name, kwargs)
            return function(*args, **kwargs)
        self._check_device_call(name, args, has_host_inputs=False in locations)
        function = _run_lstm_cell if function is fused_lstm_cell else function
        return self._run_on_device(function, args, kwargs)

    def report_sync(self, operation):
        if self.is_capturing:
            raise CaptureError(f"{operation} synchronizes with the host during a capture")
        if self._sync_debug_mode:
            message = "called a synchronizing CUDA operation"
            warnings.warn(message, skip_file_prefixes=_INTERNAL_PATHS, stacklevel=2)

    def get_sync_debug_mode(self):
        return self._sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self._sync_detector.close()
        self._sync_debug_mode = {0: 0, "warn": 1}[mode]
        if self._sync_debug_mode:
            self._sync_detector.enter_context(SyncDetector(self))

    def synchronize_device(self, *_):
        self.report_sync("synchronize")

    def _run_on_device(self, function, args, kwargs):
        self.is_device_call = True
        try:
            return mark_on_device(function(*args, **kwargs))
        finally:
            self.is_device_call = False

    def _report_transfer(self, name, kwargs):
        if self.is_capturing or not kwargs.get("non_blocking"):
            self.report_sync(f"a transfer by {name}")

    def _check_device_call(self, name, args, has_host_inputs):
        if name in ("numpy", "__array__"):
            raise MixedDeviceError("a CUDA tensor cannot be converted to NumPy")
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_advanced = any(isinstance(index, Tensor | list) for index in indices)
            operands = list_tensors([args[0], args[2:]])
            if not is_advanced or all(map(is_on_device, operands)):
                if has_host_inputs or any(isinstance(index, list) for index in indices):
                    self._report_transfer(name, {})
                return
        if has_host_inputs:  # even a scalar, whose value a graph would not update
            raise MixedDeviceError(f"{name} received both CPU and CUDA tensors")
        if name == "tolist":
            self.report_sync(name)

    def _convert_tensor(self, function, args, kwargs):
        """Run one of `_CONVERSIONS`, which copies if it changes the device."""
        name, source = function.__name__, args[function.__name__ == "new_tensor"]
        is_from_device = isinstance(source, Tensor) and is_on_device(source)
        target = kwargs.pop("device", None)
        if name in ("cpu", "cuda"):
            function, args, target = Tensor.to, args[:1], name
        elif name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            args, target = (source, "cpu", *args[2:]), args[1]
        elif name in ("to", "new_tensor") and target is None:
            target = list_tensors(args[:2] if name == "to" else args[0])[-1]
        is_to_device = is_from_device if target is None else _is_cuda(target)
        if is_to_device != is_from_device:
            self._report_transfer(name, kwargs)
            result = function(*args, **kwargs).clone()
            return mark_on_device(result) if is_to_device else result
        if is_to_device:
            return self._run_on_device(function, args, kwargs)
        return function(*args, **kwargs)


class EmulatedGraph:
    """The methods of `torch.cuda.CUDAGraph` that `CudaGraphFunction` calls."""

    def __init__(self, gpu):
        self._gpu = gpu

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._recorder = OperatorRecorder(self._gpu).__enter__()
        self._gpu.is_capturing = True

    def capture_end(self):
        self._gpu.is_capturing = False
        self._recorder.__exit__(None, None, None)
        self._recorder.undo_effects()

    def replay(self):
        self._recorder.replay_operators()


@contextmanager
def emulate_gpu():
    """Replace this process's CUDA device with an `EmulatedGpu`."""
    gpu = EmulatedGpu()
    stream = SimpleNamespace(synchronize=gpu.synchronize_device)
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 0.0, **vars(stream))
    cuda_functions = {
        "Event": lambda **_: event,
        "CUDAGraph": partial(EmulatedGraph, gpu),
        "graph_pool_handle": lambda: None,
        "Stream": lambda: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "synchronize": gpu.synchronize_device,
        "get_sync_debug_mode": gpu.get_sync_debug_mode,
        "set_sync_debug_mode": gpu.set_sync_debug_mode,
        "empty_cache": lambda: None,
        "mem_get_info": lambda *_: (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    with pytest.MonkeyPatch.context() as monkeypatch, gpu:
        for name, function in cuda_functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(SharedArrays, "map_to_device", _map_to_device)
        yield gpu


def _map_to_device(shared, device):
    tensors = as_tensors(shared.arrays)
    return nullcontext(mark_on_device(tensors) if _is_cuda(device) else tensors)


def _is_cuda(target):
    if isinstance(target, Tensor):
        return is_on_device(target)
    return torch.device(target).type == "cuda"


def _run_lstm_cell(input_gates, hidden_gates, cell):
    """Compute `fused_lstm_cell`, which has no CPU kernel."""
    assert input_gates.dtype == hidden_gates.dtype == cell.dtype
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell
