"""`CudaGraphFunction`, on the emulated GPU and on a real one."""

import gc
import math

import pytest
import torch
from device.toy_modules import SYNCING_FUNCTIONS
from device.toy_workers import call_syncing_functions
from helpers import wait_until

from asyncrl.parallel.process import WorkerFinished
from asyncrl.parallel.supervisor import Abort, Supervisor
from asyncrl.utils.cuda_graph import CudaGraphFunction

CUDA = torch.device("cuda")


def test_each_call_executes_once_with_its_own_arguments_and_result(any_gpu, caplog):
    total, python_calls = torch.zeros((), device=CUDA), []

    def accumulate(values):
        python_calls.append(len(values))
        return total.add_(values.sum()) * 2

    function, sizes = CudaGraphFunction(accumulate, CUDA), [1, 2] * 5
    results = [function(torch.full((size,), float(i))) for i, size in enumerate(sizes)]
    expected = 2 * (torch.arange(10.0) * torch.tensor(sizes)).cumsum(0)
    assert torch.stack(results).tolist() == expected.tolist()
    assert python_calls == [1, 2] * 3  # two warm-up calls and a capture for each shape
    assert not caplog.messages


def test_recapture_updates_python_numbers(any_gpu):
    scale, ones = 2, torch.ones(1)
    function = CudaGraphFunction(lambda values: values * scale, CUDA)
    assert [function(ones).item() for _ in range(3)] == [2, 2, 2]
    scale = 3
    assert function(ones).item() == 2
    function.recapture()
    function.recapture()
    assert function(ones).item() == 3


def test_garbage_collection_is_paused_only_during_capture(any_gpu):
    enabled_flags = []

    def record_gc_state(values):
        enabled_flags.append(gc.isenabled())
        return values + 1

    function = CudaGraphFunction(record_gc_state, CUDA)
    for _ in range(3):
        function(torch.ones(1))
    assert [*enabled_flags, gc.isenabled()] == [True, True, False, True]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SYNCING_FUNCTIONS)
def test_function_that_synchronizes_runs_eagerly(any_gpu, caplog, name, grad_mode):
    call_count, syncing_function = torch.zeros((), device=CUDA), SYNCING_FUNCTIONS[name]

    def count_calls(values):
        syncing_function(values)
        return call_count.add_(1) * values.sum()

    function = CudaGraphFunction(count_calls, CUDA)
    with grad_mode():
        results = [function(torch.ones(3)).item() for _ in range(4)]
        function.recapture()
        results.append(function(torch.ones(3)).item())
    assert results == [3, 6, 9, 12, 15]
    location = f"{syncing_function.__code__.co_filename}:{syncing_function.__code__.co_firstlineno}"
    message = f"Running without a CUDA graph, which is slower: {location} waits for the GPU"
    assert caplog.messages == [message]
    assert torch.cuda.get_sync_debug_mode() == 0


def test_function_that_synchronizes_only_to_initialize_is_captured(any_gpu, caplog):
    constants = []

    def add_constant(values):
        constants.append(constants[0] if constants else torch.tensor([2.0], device=CUDA))
        return values + constants[0]

    function = CudaGraphFunction(add_constant, CUDA)
    assert [function(torch.ones(1)).item() for _ in range(5)] == [3] * 5
    assert len(constants) == 3
    assert not caplog.messages


@pytest.mark.slow
def test_fallback_in_worker_process_is_printed_once(capfd):
    messages = []
    supervisor = Supervisor(messages.append, math.inf)
    try:
        supervisor.start_worker("worker", call_syncing_functions, on_failure=Abort("{cause}"))
        wait_until(lambda: supervisor.poll_workers() or messages)
    finally:
        supervisor.close()
    assert messages == [WorkerFinished(None)]
    assert capfd.readouterr().err.count("Running without a CUDA graph") == 1
