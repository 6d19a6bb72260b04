"""Sizes that are within each option's limit, and too large together."""

import re
import resource
from pathlib import Path

import gymnasium
import psutil
import pytest
from gymnasium.wrappers import TransformObservation
from helpers import run_command
from toy_runs import train_run

import asyncrl
from asyncrl.results.evaluation import evaluate
from asyncrl.runner import memory
from asyncrl.utils.hardware import get_free_address_space

MEMORY_MESSAGE = r" need [\d.]+ [GT]B of memory, and 2\.0 GB is free"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"envs": 2**20, "rollout": 2**17}, "1,048,576 envs x 131,072 steps" + MEMORY_MESSAGE),
        ({"algo": "apex", "replay_size": 10**9}, r"buffers for \d+ envs" + MEMORY_MESSAGE),
        ({"algo": "apex", "minibatch": 2**24}, "minibatch of 16,777,216 steps" + MEMORY_MESSAGE),
        ({"algo": "muzero", "envs": 4096, "simulations": 2**14}, "simulations" + MEMORY_MESSAGE),
        ({"envs": 1024, "workers": 128}, "128 processes" + MEMORY_MESSAGE),
        ({"hidden": [2**16] * 2}, r"4,295,\d+,\d+ parameters exceed the limit of 536,870"),
        ({"hidden": [10_000] * 2}, r"100,\d+,\d+ parameters" + MEMORY_MESSAGE),
        ({"core": "lstm", "core_size": 2**14}, "parameters exceed the limit"),
        ({"policies": 1024, "hidden": [1024] * 2}, "parameters exceed the limit"),
        ({"algo": "apex", "atoms": 4096, "hidden": [2**16]}, "parameters exceed the limit"),
        ({"algo": "es", "envs": 2**16, "rollout": 1, "hidden": [256] * 2}, "exceed the limit"),
        ({"algo": "cmaes", "hidden": [2**16] * 2}, "parameters exceed the limit"),
    ],
)
def test_oversized_run_is_rejected_with_size_and_limit(options, message, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 2 * 10**9)
    with pytest.raises(asyncrl.OptionError, match=message):
        asyncrl.fit("CartPole-v1", device="cpu", **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("options", [{"episodes": 10**9}, {"workers": 10**6}])
def test_oversized_evaluation_is_rejected(options):
    ((name, value),) = options.items()
    with pytest.raises(asyncrl.OptionError, match=f"{name} is {value:,}, and the limit is"):
        evaluate(train_run("CartPole-v1"), **options)


@pytest.mark.slow
def test_command_exits_with_status_2_and_one_line():
    status, output = run_command("train", "--env CartPole-v1 --hidden 1000000 1000000")
    assert status == 2
    assert re.fullmatch(r"asyncrl: hidden is 1,000,000, and the limit is 65,536\n", output)


def test_free_address_space_is_limit_minus_mapped_bytes(monkeypatch):
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 10**9}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, -1), -1))
    assert get_free_address_space() == pytest.approx(10**9, rel=0.1)


def test_network_that_is_too_large_for_its_observations_is_rejected():
    def make_env():
        space = gymnasium.spaces.Box(0, 1, (2**20,))
        return TransformObservation(gymnasium.make("CartPole-v1"), lambda _: space.low, space)

    with pytest.raises(asyncrl.OptionError, match=r"1,07\d,\d+,\d+ parameters exceed the limit"):
        asyncrl.fit(make_env, hidden=[1024], envs=1, rollout=1, device="cpu")
