"""On an env without preprocessing, a loaded or exported Atari policy acts as in `evaluate`."""

from itertools import islice

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from toy_runs import train_run

import asyncrl
from asyncrl.artifacts.checkpoint import restore_actor
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs.factory import resolve_env
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.episodes import iterate_steps
from asyncrl.results.exporting import export

pytestmark = pytest.mark.slow


def create_run(env_id, edit_weights, env_kwargs=None, **options):
    options |= {"envs": 1, "steps": 8, "encoder": "impala", "backend": "gymnasium"}
    run_directory = RunDirectory(train_run(env_id, env_kwargs=env_kwargs or {}, **options))
    checkpoint = run_directory.load()
    edit_weights(checkpoint.learner["model"])
    run_directory.save(checkpoint)


def perturb_weights(weights):
    torch.manual_seed(0)
    for name, tensor in weights.items():
        if name.endswith("weight"):
            tensor += torch.randn_like(tensor) * (1 if "head" in name else tensor.std())


def always_select_noop(weights):
    weights["head.bias"][0] = 1000


def create_policy(kind, **options):
    """Return a function of the observation and the reward, at the start of an episode."""
    if kind == "agent":
        agent = asyncrl.load("run", **options)
        return lambda observation, reward: agent.act(observation, reward=reward, greedy=True)
    schema, _ = export("run", "policy.onnx", **options)
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in schema.items()}

    def act(observation, reward):
        inputs["obs"][0] = observation
        inputs.get("reward", [0])[0] = reward
        actions, *state = session.run(None, inputs)
        inputs.update(zip(["state"], state, strict=False))
        return actions[0]

    return act


def run_episode(env, act, max_steps):
    """Return the actions, the rewards, and whether the episode terminated."""
    observation, _ = env.reset(seed=0)
    actions, rewards, terminated = [], [0.0], False
    while len(actions) < max_steps and not terminated:
        actions.append(int(act(observation, rewards[-1])))
        observation, reward, terminated, *_ = env.step(actions[-1])
        rewards.append(reward)
    return actions, rewards[1:], terminated


@pytest.mark.parametrize(
    ("kind", "env_id", "options", "make_kwargs"),
    [
        ("agent", "PongNoFrameskip-v4", {}, {}),
        ("onnx", "PongNoFrameskip-v4", {}, {}),
        ("agent", "ALE/Pong-v5", {"frameskip": 1}, {"frameskip": 1, "obs_type": "grayscale"}),
    ],
)
def test_policy_on_single_frames_repeats_the_evaluation(kind, env_id, options, make_kwargs):
    step_count, env_kwargs = 200, {"repeat_action_probability": 0.0}
    training_kwargs = env_kwargs | {"noop_max": 0}
    create_run(env_id, perturb_weights, training_kwargs, core="gru", previous_reward=True)
    envs = resolve_env(env_id, training_kwargs).backends["gymnasium"](1)
    steps = iterate_steps(
        restore_actor(load_checkpoint("run", "latest")), envs, np.zeros(1, np.uint64), greedy=True
    )
    expected = [(s["action"].item(), s["reward"].item()) for s in islice(steps, 1, step_count + 1)]
    expected_actions, expected_rewards = zip(*expected, strict=True)
    assert len(set(expected_actions)) > 1
    assert any(expected_rewards), expected_actions

    env = gymnasium.make(env_id, **env_kwargs, **make_kwargs)
    actions, rewards, _ = run_episode(env, create_policy(kind, **options), 1 + 4 * step_count)
    assert actions == [1, *np.repeat(expected_actions, 4)]  # FIRE is part of the reset
    assert np.array_equal(np.reshape(rewards[1:], (-1, 4)).sum(1), expected_rewards)


@pytest.mark.parametrize(
    ("kind", "env_id"),
    [
        ("agent", "BreakoutNoFrameskip-v4"),
        ("agent", "ALE/Breakout-v5"),
        ("onnx", "ALE/Breakout-v5"),
    ],
)
def test_policy_that_never_fires_completes_breakout(kind, env_id):
    create_run(env_id, always_select_noop)
    actions, _, terminated = run_episode(gymnasium.make(env_id), create_policy(kind), 700)
    assert terminated
    assert np.mean(actions) < 0.2


@pytest.mark.parametrize("kind", ["agent", "onnx"])
def test_policy_that_never_fires_continues_yars_revenge(kind):
    create_run("ALE/YarsRevenge-v5", always_select_noop)
    env = gymnasium.make("ALE/YarsRevenge-v5")
    actions, *_ = run_episode(env, create_policy(kind), 850)
    assert env.unwrapped.ale.lives() <= 2  # the game waits at 3 without FIRE
    assert np.mean(actions) < 0.02


def test_frameskip_must_be_1_or_that_of_training():
    create_run("ALE/Pong-v5", always_select_noop)
    with pytest.raises(asyncrl.OptionError, match="frameskip must be 1 or 4, not 2"):
        asyncrl.load("run", frameskip=2)
