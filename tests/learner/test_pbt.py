"""Population-based training."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import create_test_trainer, read_metrics
from torch.testing import assert_close

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.results.evaluation import evaluate


class EchoEnv(gymnasium.Env):
    """The reward is 1 if the action equals the observed bit."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2, size=1).astype(np.float32)
        return self.bit, {}

    def step(self, action):
        return self.bit, float(action == self.bit[0]), True, False, {}


def fit_population(**options):
    defaults = {"envs": 12, "rollout": 16, "hidden": (16,), "mode": "serial", "device": "cpu"}
    population = {"policies": 3, "policy_lrs": (1e-9, 1e-9, 0.02), "generation_steps": 500}
    return asyncrl.fit(EchoEnv, **defaults | population | options)


def read_member_returns(run_directory):
    record = read_metrics(run_directory)[-1]
    return [record[f"member{index}/return_mean"] for index in range(3)]


def read_lineage(run_directory):
    return list(map(json.loads, Path(run_directory, "lineage.jsonl").read_text().splitlines()))


def test_members_without_selection_train_independently_and_load_by_index():
    run = fit_population(run_dir="run", steps=6000, generation_steps=0)
    assert read_member_returns("run") == pytest.approx([0.5, 0.5, 1], abs=0.2)
    assert run.return_mean == read_member_returns("run")[2]
    assert not read_lineage("run")
    results = {m: evaluate("run", 50, member=m, env=EchoEnv, workers=1) for m in (None, 0, 2)}
    assert results[0].return_mean < 0.8 < results[None].return_mean == results[2].return_mean
    assert asyncrl.load("run").act(np.ones(1), greedy=True) == 1
    with pytest.raises(asyncrl.OptionError, match="from 0 to 2"):
        asyncrl.load("run", member=3)


@pytest.mark.parametrize(
    ("mode", "workers"), [("serial", 1), pytest.param("sync", 2, marks=pytest.mark.slow)]
)
def test_selection_replaces_worst_member_and_lineage_survives_resume(mode, workers, device):
    fit_population(run_dir="run", steps=2500, mode=mode, workers=workers, device=device)
    (event,) = read_lineage("run")
    assert (event["parent"], event["cause"]) == (2, "selection")
    assert 0.02 / 1.5 <= event["lr"] <= 0.02 * 1.5
    assert event["lr"] != 0.02
    asyncrl.fit(EchoEnv, run_dir="run", steps=2800, mode="serial", workers=1)
    assert read_metrics("run")[-1][f"member{event['member']}/lr"] == event["lr"]
    asyncrl.fit(EchoEnv, run_dir="run", steps=6000)
    assert read_lineage("run")[0] == event
    assert min(read_member_returns("run")) > 0.9
    generation = RunDirectory("run").load().learner["generation"]
    assert generation == read_metrics("run")[-1]["generation"] >= 3


@pytest.mark.parametrize("algo", ["apex", pytest.param("muzero", marks=pytest.mark.slow)])
def test_off_policy_members_use_separate_learning_rates(algo, device):
    options = {"replay_ratio": 4, "replay_warmup": 0, "minibatch": 32, "replay_size": 1000}
    options |= {"policies": 2, "policy_lrs": (1e-9, 0.01), "generation_steps": 0}
    fit_population(algo=algo, run_dir="run", steps=2000, device=device, **options)
    weights = [state["model"] for state in RunDirectory("run").load().learner["members"]]
    biases = [max(v.abs().max() for k, v in w.items() if k.endswith("bias")) for w in weights]
    assert biases[0] < 1e-6 < 0.01 < biases[1]


def test_diverged_member_is_replaced_immediately():
    with create_test_trainer(EchoEnv, policies=2) as (learner, sampler):
        with torch.no_grad():
            learner.algorithm.actor.model[0].head.bias[-1] = torch.nan  # the value output
        learner.run_iteration(sampler)
        state = learner.state_dict()
    assert_close(state["members"][0]["model"], state["members"][1]["model"])
    assert json.loads(state["lineage"])["cause"] == "diverged"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"envs": 10}, "multiple of 3 because of --policies; try 9 or 12"),
        ({"policies": 2}, "has 3 rates"),
        ({"algo": "es"}, "no mutable hyperparameters"),
    ],
)
def test_fit_rejects_invalid_population_options(options, message):
    with pytest.raises(asyncrl.OptionError, match=message):
        fit_population(**options)
