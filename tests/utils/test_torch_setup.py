"""The public functions neither depend on nor change the caller's process-wide state."""

import random
import sys
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import torch
from helpers import fit_small_run
from torch.backends import cuda, cudnn, mkldnn

import asyncrl
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export
from asyncrl.utils.torch_setup import configure_torch, preserve_torch_state

OPERATORS = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
SETTERS = {
    "defaults": lambda: None,
    "matmul": partial(setattr, cuda.matmul, "fp32_precision", "tf32"),
    "conv": partial(setattr, cudnn.conv, "fp32_precision", "ieee"),
    "all_backends": partial(setattr, torch.backends, "fp32_precision", "tf32"),
    "allow_tf32": partial(setattr, cuda.matmul, "allow_tf32", True),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "flush_denormal": partial(torch.set_flush_denormal, True),
}


@pytest.fixture(autouse=True)
def _reset_settings():
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for operator in OPERATORS:
        operator.fp32_precision = "none"
    cudnn.allow_tf32 = True
    torch.set_flush_denormal(False)
    torch.set_default_dtype(torch.float32)


def get_process_state():
    state = {
        "precisions": [operator.fp32_precision for operator in OPERATORS],
        "settings": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "flushes_denormals": sys.float_info.min / 2 == 0,
        "generators": (
            torch.get_rng_state().tolist(),
            str(np.random.get_state()),
            random.getstate(),
        ),
    }
    with suppress(RuntimeError):
        state["matmul_precision"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        state["cudnn_allow_tf32"] = cudnn.allow_tf32
    return state


@contextmanager
def assert_state_is_restored():
    expected = get_process_state()
    yield
    assert get_process_state().items() >= expected.items()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("setter", SETTERS)
def test_precision_overrides_and_restores_caller_settings(setter, precision):
    SETTERS[setter]()
    with assert_state_is_restored(), preserve_torch_state():
        configure_torch(2, 1, precision)
        random.random(), np.random.random()
        cuda_precision = "tf32" if precision == "bf16" else "ieee"
        assert get_process_state()["precisions"] == [cuda_precision] * 3 + ["ieee"] * 3
        assert cuda.matmul.allow_tf32 == cudnn.allow_tf32 == (precision == "bf16")


def test_restored_operator_still_inherits_precision():
    with preserve_torch_state():
        configure_torch(1, 1, "fp32")
    torch.backends.fp32_precision = "tf32"
    assert cuda.matmul.fp32_precision == "tf32"


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_context",
    [
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
    ],
)
def test_public_functions_are_isolated_from_caller_state(make_context):
    SETTERS["matmul"]()
    SETTERS["conv"]()
    torch.set_default_dtype(torch.float64)
    with make_context():
        with assert_state_is_restored():
            run = fit_small_run(steps=100)
            evaluate(run.dir, 2)
            agent = asyncrl.load(run.dir)
            export(run.dir, "policy.onnx")
        assert agent.act(np.zeros(4, np.float32)) in (0, 1)


@pytest.mark.gpu
def test_fit_restores_cuda_generator():
    torch.rand(1, device="cuda")
    expected = torch.cuda.get_rng_state()
    fit_small_run(steps=100, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), expected)
