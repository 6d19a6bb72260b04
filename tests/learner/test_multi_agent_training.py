"""End-to-end training on multi-agent envs, and the evaluation and export of those runs."""

import numpy as np
import onnxruntime
import pytest
from helpers import read_metrics
from PIL import Image
from toy_multi_agent_envs import NimEnv, SpeakerListenerEnv, StaggeredAgentsEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export

OPTIONS = {
    "mode": "serial",
    "device": "cpu",
    "envs": 16,
    "rollout": 16,
    "hidden": (16,),
    "lr": 0.01,
}


@pytest.mark.slow
def test_self_play_run_learns_resumes_and_evaluates(device):
    options = OPTIONS | {"mode": "sync", "workers": 2, "self_play": 2, "self_play_steps": 1000}
    options["device"] = device
    asyncrl.fit("toy_multi_agent_envs:NimEnv", run_dir="run", steps=4000, **options)
    asyncrl.fit(run_dir="run", steps=6000, mode="serial", workers=1)
    result = evaluate("run", 200, opponent="random", greedy=True, workers=1, video="game.gif")
    assert set(result.returns[:10:2]) == {1}  # as the first player
    assert result.outcomes["wins"] == pytest.approx(100 + 75, abs=15)
    assert sum(result.outcomes.values()) == 200
    assert (result.video.score, result.video.length) == (1, 3)
    with Image.open("game.gif") as video:
        video.seek(video.n_frames - 1)
        assert video.convert("L").getextrema() == (0, 0)  # the final frame, not the next reset
    assert RunDirectory("run").load("best").steps == RunDirectory("run").load().steps
    self_match = evaluate("run", 10, opponent="run", greedy=True, workers=1)
    assert self_match.returns == [1, -1] * 5

    agents, env, rewards = asyncrl.load("run"), NimEnv(), []
    env.reset()
    for name in env.agent_iter():
        observation, reward, terminated, _, _ = env.last()
        env.step(None if terminated else agents[name].act(observation, greedy=True))
        rewards.append((name, reward))
    assert (0, 1) in rewards


def test_teams_with_different_spaces_learn_together():
    options = OPTIONS | {"target_return": 0.9, "steps": 60_000}
    run = asyncrl.fit("toy_multi_agent_envs:SpeakerListenerEnv", run_dir="run", **options)
    assert run.stopped_by == "target_return"
    assert {"speaker/entropy", "listener/value_loss"} <= read_metrics("run")[-1].keys()
    assert any("return/speaker" in record for record in read_metrics("run"))
    assert evaluate("run", 20, greedy=True, workers=1).team_returns == {"speaker": 1, "listener": 1}
    agents, env = asyncrl.load("run"), SpeakerListenerEnv()
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = agents.act({name: observations.get(name) for name in env.agents}, greedy=True)
        observations, rewards, *_ = env.step(actions)
    assert rewards["listener"] == 1
    with pytest.raises(asyncrl.OptionError, match="--team speaker or listener"):
        export("run", "policy.onnx")


@pytest.mark.slow
def test_population_with_central_critics_acts_and_exports_without_global_state():
    options = OPTIONS | {"critic": "central", "policies": 2, "teams": "one"}
    asyncrl.fit("toy_multi_agent_envs:StaggeredAgentsEnv", run_dir="run", steps=2000, **options)
    inputs, _ = export("run", "policy.onnx", member=1)
    assert list(inputs) == ["obs"]
    observations = np.arange(6, dtype=np.float32)[:, None]
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    agent = asyncrl.load("run", member=1)["late_0"]
    assert exported.tolist() == [agent.act(obs, greedy=True) for obs in observations]


@pytest.mark.parametrize("algo", [pytest.param("a2c", marks=pytest.mark.slow), "apex"])
def test_algorithm_learns_turn_based_env(algo):
    options = {"replay_ratio": 2, "replay_size": 4000, "target_period": 20, "exploration_steps": 0}
    asyncrl.fit(NimEnv, algo=algo, run_dir="run", steps=10_000, **OPTIONS | options)
    result = evaluate("run", 20, opponent="random", greedy=True, workers=1, env=NimEnv)
    assert set(result.returns[::2]) == {1}


def test_default_gamma_follows_short_time_limit():
    run = asyncrl.fit("mpe/simple_spread-v4", steps=1, **OPTIONS | {"envs": 2})
    assert (run.config.gamma, run.steps) == (0.92, 2 * 16 * 3)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (NimEnv, {"critic": "central"}, r"needs state\(\)"),
        (StaggeredAgentsEnv, {"critic": "central", "algo": "apex"}, "has no --critic central"),
        (NimEnv, {"algo": "es"}, "needs an env with one agent"),
        (NimEnv, {"algo": "muzero"}, "needs an env with one agent"),
        (SpeakerListenerEnv, {"algo": "sac"}, "sac"),
        (NimEnv, {"rotation": 2}, "--rotation needs"),
        ("CartPole-v1", {"self_play": 2}, "--self-play needs a PettingZoo env"),
        ("classic/connect_for-v3", {}, "did you mean 'classic/connect_four-v3'"),
    ],
)
def test_fit_rejects_unsupported_multi_agent_options(env, options, message):
    with pytest.raises(asyncrl.OptionError, match=message):
        asyncrl.fit(env, steps=1, **OPTIONS | options)


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        ({"reward": float("nan")}, "step 2: speaker's reward is NaN"),
        ({"rewards_unknown_agent": True}, "step 1: the agent 'unknown' is not in possible_agents"),
    ],
)
def test_env_error_names_agent_and_step(env_kwargs, message):
    with pytest.raises(asyncrl.RunError, match=message):
        asyncrl.fit(SpeakerListenerEnv, env_kwargs=env_kwargs, steps=1000, **OPTIONS)
