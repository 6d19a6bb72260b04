"""An exported policy returns the same actions as the loaded agent."""

import sys
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import run_command
from toy_envs import NoiseEnv
from toy_runs import train_run

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.export import export_run
from asyncrl.models.encoders import ACTIVATIONS
from asyncrl.results.exporting import export

NESTED_OBSERVATIONS = Dict(
    planes=Box(0, 255, (3, 24, 28), np.uint8),
    frames=Box(0, 255, (2, 24, 24, 3), np.uint8),
    stack=Box(0, 255, (2, 3, 24, 24), np.uint8),
    token=Discrete(10**6),
    depth=Box(0, 9, (24, 24), np.float64),
    nested=Tuple([Discrete(4, start=-2), MultiBinary(3), Box(0, 90, (2, 2), np.int16)]),
)
MIXED_ACTIONS = Dict(
    gear=Discrete(3, start=-1),
    keys=MultiDiscrete([2, 5], start=[1, 0]),
    torque=Box(np.float32([-2, 0, -np.inf]), np.float32([4, np.inf, np.inf])),
    nested=Tuple([MultiBinary(2), Box(-9, 9, (2, 2), np.int32)]),
)


class MaskedMixedActionEnv(NoiseEnv):
    """Its mask has no entries for the continuous component of its action."""

    def __init__(self):
        super().__init__(actions=Tuple([Box(-1, 1, (2,)), Discrete(4)]))

    def observe(self):
        return super().observe()[0], {"action_mask": self.mask}


CASES = {
    "vector to box": (partial(gymnasium.make, "Pendulum-v1", max_episode_steps=20), {}),
    "HWC, LSTM, mask in observation": (
        partial(NoiseEnv, Box(0, 255, (36, 44, 3), np.uint8), masked="observation"),
        {"core": "lstm", "critic": "separate"},
    ),
    "nested to mixed, GRU, previous action and reward": (
        partial(NoiseEnv, NESTED_OBSERVATIONS, MIXED_ACTIONS),
        {"core": "gru", "previous_action": True, "previous_reward": True},
    ),
    "mask in info": (MaskedMixedActionEnv, {"previous_reward": True, "critic": "separate"}),
    "categories": (partial(gymnasium.make, "minigrid:MiniGrid-DoorKey-5x5-v0", max_steps=20), {}),
}
DEFAULT_CASE = "nested to mixed, GRU, previous action and reward"  # the others are marked slow


def perturb_weights(path):
    """Add noise to the run's weights, so that its actions depend on all inputs; return its spec."""
    run_directory = RunDirectory(path)
    checkpoint = run_directory.load()
    for name, tensor in checkpoint.learner["model"].items():
        if name.endswith(("weight", "table")):
            tensor += torch.randn_like(tensor) * (1 if "head" in name else tensor.std())
    run_directory.save(checkpoint)
    return checkpoint.spec


def assert_actions_match(spec, make_env, step_count, batch_size):
    """Step `batch_size` envs whose episodes end at different steps; return the state and agents."""
    session = onnxruntime.InferenceSession("policy.onnx")
    input_shapes = {item.name: item.shape for item in session.get_inputs()}
    envs = [make_env() for _ in range(batch_size)]
    agents = [asyncrl.load("run") for _ in range(batch_size)]
    resets = [env.reset(seed=seed) for seed, env in enumerate(envs)]
    observations, infos = map(list, zip(*resets, strict=True))
    rewards = np.zeros(batch_size, np.float32)
    state = np.zeros((batch_size, input_shapes.get("state", [0, 0])[1]), np.float32)
    distinct_actions, rounding_count = set(), 0
    for step in range(step_count):
        inputs = {"reward": rewards, "state": state}
        for name, leaf in spec.observations.items():
            is_in_info = leaf.kind == "mask" and not leaf.path
            sources, path = (infos, ["action_mask"]) if is_in_info else (observations, leaf.path)
            inputs[name] = np.array([reduce(getitem, path, source) for source in sources])
        results = session.run(None, {name: inputs[name] for name in input_shapes})
        outputs = dict(zip([item.name for item in session.get_outputs()], results, strict=True))
        state = outputs.get("next_state", state)
        for row, (env, agent) in enumerate(zip(envs, agents, strict=True)):
            action = agent.act(observations[row], reward=rewards[row], info=infos[row], greedy=True)
            distinct_actions.add(str(action))
            for name, leaf in spec.actions.items():
                expected = np.asarray(reduce(getitem, leaf.path, action))
                actual, atol = outputs[name][row], 1e-3
                if leaf.kind == "numbers" and expected.dtype.kind == "i":
                    rounding_count, atol = rounding_count + np.sum(actual != expected), 1
                np.testing.assert_allclose(actual, expected, 1e-3, atol, strict=True)
            observations[row], rewards[row], *dones, infos[row] = env.step(action)
            if any(dones) or step == 3 + row:
                observations[row], infos[row] = env.reset()
                agent.reset()
                state[row] = rewards[row] = 0
    assert rounding_count <= 1, "a value is rarely close enough to a half to round differently"
    assert len(distinct_actions) > 1, "a constant action would make the comparison vacuous"
    return state, agents


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == DEFAULT_CASE else pytest.mark.slow) for c in CASES]
)
def test_exported_policy_matches_agent_across_episodes(case):
    make_env, options = CASES[case]
    spec = perturb_weights(train_run(make_env, **options))
    export("run", "policy.onnx", env=make_env)
    assert_actions_match(spec, make_env, step_count=50, batch_size=5)
    assert sorted(path.name for path in Path().iterdir()) == ["policy.onnx", "run"]


@pytest.mark.slow
def test_exported_atari_policy_accepts_screen_or_frame_stack():
    spec = perturb_weights(
        train_run("ALE/SpaceInvaders-v5", envs=1, steps=8, encoder="impala", core="gru")
    )
    export("run", "policy.onnx")
    make_env = partial(gymnasium.make, "ALE/SpaceInvaders-v5")
    state, (agent,) = assert_actions_match(spec, make_env, step_count=80, batch_size=1)
    np.testing.assert_allclose(state, agent._step["state"], atol=1e-3)
    inputs, _ = export("run", "policy.onnx", stacked=True)
    assert inputs == {"obs": ((4, 84, 84), "uint8"), "state": ((8,), "float32")}


def test_export_command_uses_stored_dtype_if_env_is_not_importable(capsys, caplog):
    train_run(lambda: NoiseEnv(Box(0, 1, (3,), np.float64)))
    export_run("run", out="models/p.onnx")
    assert "the inputs have their stored dtypes" in caplog.text
    assert "input   obs     float64  [batch, 3]" in capsys.readouterr().out
    assert onnxruntime.InferenceSession("models/p.onnx").get_inputs()[0].shape == ["batch", 3]


@pytest.mark.slow
def test_export_command_prints_nothing_at_exit():
    train_run(NoiseEnv)
    status, output = run_command("export", "run --out policy.onnx")
    assert status == 0
    assert output.splitlines()[-1].startswith("  output ")


def test_export_rejects_network_with_static_batch_size(monkeypatch):
    train_run(NoiseEnv)
    Path("policy.onnx").write_text("existing")
    monkeypatch.setitem(ACTIVATIONS, "relu", lambda values: values.reshape(len(values), -1))
    with pytest.raises(asyncrl.RunError, match="cannot be exported"):
        export("run", "policy.onnx")
    assert Path("policy.onnx").read_text() == "existing"


def test_export_rejects_invalid_arguments_before_tracing(monkeypatch):
    Path("file").touch()
    Path("dir.onnx").mkdir()
    messages = {"a.pt": "end in .onnx", "file/a.onnx": "Not a dir", "dir.onnx": "is a directory"}
    for out, message in (messages | {"a.onnx": "not a run directory"}).items():
        with pytest.raises(asyncrl.OptionError, match=message):
            export("missing", out)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(asyncrl.OptionError, match=r'pip install ".\[export\]"'):
        export("missing", "a.onnx")
