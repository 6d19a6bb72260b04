import pytest
from device.emulator import emulate_gpu

from asyncrl.utils import cuda_graph


@pytest.fixture
def emulated_gpu():
    with emulate_gpu():
        yield


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Run the test on the emulated GPU and on a real one, which also validates the emulation."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")


@pytest.fixture(autouse=True)
def _reset_fallback_messages():
    cuda_graph._log_eager_fallback.cache_clear()


@pytest.fixture
def graph_functions(monkeypatch):
    """The `CudaGraphFunction`s that the test has called."""
    functions, call = set(), cuda_graph.CudaGraphFunction.__call__

    def record_call(self, *arguments):
        functions.add(self)
        return call(self, *arguments)

    monkeypatch.setattr(cuda_graph.CudaGraphFunction, "__call__", record_call)
    return functions
