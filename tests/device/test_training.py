"""Every algorithm and network, on the emulated GPU, on fake CUDA tensors and on a real GPU."""

import json

import pytest
import torch
from device.fake_tensors import run_on_fake_tensors
from device.operators import list_tensors
from device.training import CASES, list_cases, train_case, train_case_eagerly
from torch.utils._pytree import tree_flatten

from asyncrl.learner.algorithms import ALGORITHMS
from asyncrl.learner.policy_gradient import PolicyGradient
from asyncrl.protocols import Algorithm
from asyncrl.utils.cuda_graph import CudaGraphFunction


def assert_equal_states(actual_states, expected_states, tolerance=0.0):
    actual, actual_structure = tree_flatten(actual_states)
    expected, expected_structure = tree_flatten(expected_states)
    assert actual_structure == expected_structure
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        if isinstance(expected_leaf, str):
            assert actual_leaf == expected_leaf
        else:
            torch.testing.assert_close(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance)


def assert_all_captured(graph_functions):
    assert graph_functions
    for function in graph_functions:
        assert not function._synchronizes
        assert function._graphs or function._stale_graphs, f"{function._function} has no graph"


def test_cases_cover_every_algorithm():
    assert {options.get("algo", "appo") for _, options in CASES.values()} == set(ALGORITHMS)


@pytest.mark.parametrize(("name", "precision"), list_cases(["impala_encoder_lstm", "td3"]))
def test_training_with_graphs_equals_eager_training(emulated_gpu, graph_functions, name, precision):
    states = train_case(name, precision)
    assert_all_captured(graph_functions)
    assert all(tensor.is_cpu for tensor in list_tensors(states))
    assert_equal_states(states, train_case_eagerly(name, precision))
    if name.startswith("population"):
        events = map(json.loads, states[-2]["lineage"].splitlines())
        assert any(event["cause"] == "selection" for event in events)


@pytest.mark.slow
def test_comparison_detects_stale_hyperparameters(emulated_gpu, monkeypatch):
    monkeypatch.setattr(PolicyGradient, "set_hyperparameters", Algorithm.set_hyperparameters)
    states, eager_states = train_case("population"), train_case_eagerly("population")
    with pytest.raises(AssertionError):
        assert_equal_states(states, eager_states)


@pytest.mark.slow
def test_off_policy_graphs_follow_mutated_hyperparameters(emulated_gpu):
    options = {"algo": "device.toy_modules:ScaledErrorApex", "policies": 2, "envs": 16}
    options |= {"generation_steps": 32, "steps": 1000, "minibatch": 16}
    assert_equal_states(train_case("apex", **options), train_case_eagerly("apex", **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["appo", "sac", "impala_encoder_lstm", "dict_observations"])
def test_gpu_branches_equal_cpu_branches(emulated_gpu, name):
    assert_equal_states(train_case(name), train_case(name, device="cpu"), tolerance=1e-3)


@pytest.mark.parametrize(("name", "precision"), list_cases())
def test_captured_functions_run_on_fake_cuda_tensors(emulated_gpu, monkeypatch, name, precision):
    checked_functions = set()

    def check_and_call(self, *arguments):
        inputs = [argument.to("cuda") for argument in arguments]
        if self not in checked_functions:
            checked_functions.add(self)
            run_on_fake_tensors(self._function, *inputs)
        return self._function(*inputs)

    monkeypatch.setattr(CudaGraphFunction, "__call__", check_and_call)
    train_case(name, precision, iteration_count=3)
    assert checked_functions


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), list_cases(CASES))
def test_training_is_captured_on_real_gpu(graph_functions, name, precision):
    train_case(name, precision)
    assert_all_captured(graph_functions)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("appo", {"encoder": "device.toy_modules:SyncingEncoder"}),
        ("appo", {"core": "device.toy_modules:SyncingCore"}),
        ("appo", {"algo": "device.toy_modules:SyncingGain"}),
        ("apex", {"algo": "device.toy_modules:SyncingLearn"}),
    ],
    ids=["encoder", "core", "gain", "learn"],
)
def test_custom_code_that_synchronizes_runs_eagerly(any_gpu, caplog, name, options):
    state = train_case(name, iteration_count=3, **options)[-1]
    (message,) = caplog.messages
    assert message.startswith("Running without a CUDA graph")
    assert "toy_modules.py:" in message
    assert state["adam_steps"] == state["version"] > 3
