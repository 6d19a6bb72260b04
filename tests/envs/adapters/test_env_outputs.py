"""What an env returns reaches the step buffer unchanged, or is an error."""

from functools import partial
from itertools import count

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import VectorEnv
from helpers import fit_small_run
from toy_envs import CounterEnv

from asyncrl.envs import probe
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import OptionError, RunError
from asyncrl.parallel.heartbeat import WorkerContext, worker_context
from asyncrl.spec import ACTION_MASK, get_team_field
from asyncrl.utils.tensors import allocate_tensors


class StaticBuffers:
    """Outputs that all envs share, as those of a native library do."""

    def __init__(self):
        self.value, self.mask = np.zeros(1, np.float32), np.zeros(3, bool)
        self.info = {"action_mask": self.mask, "nested": {"value": self.value}}

    def fill(self, value):
        self.value[:], self.mask[:] = value, np.arange(3) == value % 3


@pytest.mark.parametrize("container", ["array", "view", "tensor", "dict"])
def test_envs_that_share_buffers_keep_their_outputs(start_envs, container):
    buffers, values, messages = StaticBuffers(), count(), []
    observation = {
        "array": buffers.value,
        "view": memoryview(buffers.value),
        "tensor": torch.from_numpy(buffers.value),
        "dict": {"a": buffers.value},
    }[container]

    class SharingEnv(CounterEnv):
        """Each call outputs the next integer. The step that outputs 4 truncates."""

        if container == "dict":
            observation_space = Dict(a=CounterEnv.observation_space)

        def reset(self, *, seed=None, options=None):
            buffers.fill(next(values))
            return observation, buffers.info

        def step(self, action):
            self.reset()
            return observation, buffers.value, False, buffers.value[0] == 4, buffers.info

    values = count(-1)  # the probe resets once
    with worker_context.set(WorkerContext(send_message=messages.append)):
        envs, arrays = start_envs(SharingEnv, env_count=3)
    name = next(iter(envs.spec.observations))
    assert arrays[name][:, 0].tolist() == arrays[ACTION_MASK].argmax(1).tolist() == [0, 1, 2]
    envs.step(arrays, arrays)
    assert arrays[name][:, 0].tolist() == [3, 5, 6]
    assert arrays[ACTION_MASK].argmax(1).tolist() == [0, 2, 0]
    assert arrays["reward"].tolist() == [3, 4, 6]
    assert (arrays[f"final_{name}"][1, 0], arrays[f"final_{ACTION_MASK}"][1].argmax()) == (4, 1)
    assert messages[0].sums == {"info/nested/value": (13, 3), "final_info/nested/value": (4, 1)}


def test_multi_agent_envs_that_share_buffers_keep_their_outputs(start_envs):
    buffers, values = StaticBuffers(), count(-1)

    class SharingEnv:
        possible_agents = agents = ("a",)

        def observation_space(self, agent):
            return CounterEnv.observation_space

        def action_space(self, agent):
            return Discrete(3)

        def reset(self, seed=None):
            buffers.fill(next(values))
            return {"a": buffers.value}, {"a": buffers.info}

        def step(self, actions):
            observations, infos = self.reset()
            return observations, {"a": 0}, {}, {}, infos

        def close(self):
            pass

    envs, arrays = start_envs(SharingEnv, env_count=3)
    envs.step(arrays, arrays)
    assert arrays[get_team_field(0, "obs")].ravel().tolist() == [3, 4, 5]
    assert arrays[get_team_field(0, ACTION_MASK)].argmax(2).ravel().tolist() == [0, 1, 2]


class LateValueEnv(gymnasium.Env):
    """Observes zeros, and `value` in its steps."""

    action_space = Discrete(2)

    def __init__(self, space, value):
        self.observation_space, self.space, self.value = Dict(key=space), space, value

    def reset(self, *, seed=None, options=None):
        return {"key": np.zeros(self.space.shape, self.space.dtype)}, {}

    def step(self, action):
        return {"key": np.full(self.space.shape, self.value)}, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "value", "dtypes"),
    [
        (Box(0, 255, (24, 24, 1), np.uint8), np.float32(0.9), "float32 .* uint8"),
        (Box(0, 255, (24, 24), np.uint8), np.int64(256), "int64 .* uint8"),
        (Box(0, 255, (24, 24, 1), np.uint8), np.int8(-1), "int8 .* uint8"),
        (Discrete(3), 1.5, "float64 .* int64"),
        (Box(0, 1, (2,)), 1j, "complex128 .* float32"),
    ],
)
def test_lossy_cast_error_names_key_and_both_dtypes(start_envs, space, value, dtypes):
    envs, arrays = start_envs(partial(LateValueEnv, space, value))
    with pytest.raises(RunError, match=f"step 1: obs.key has {dtypes}"):
        envs.step(arrays, arrays)


def test_exact_cast_is_accepted(start_envs):
    envs, arrays = start_envs(partial(LateValueEnv, Box(0, 255, (24, 24), np.uint8), 200.0))
    envs.step(arrays, arrays)
    assert (arrays["obs.key"] == 200).all()


@pytest.mark.parametrize(
    "space", [Box(0, 9, (2,)), Box(0, 9, (2,), np.int64), Box(0, 255, (3, 20, 20), np.uint8)]
)
def test_batch_may_mix_arrays_lists_and_dtypes(start_envs, space):
    class MixedEnv(gymnasium.Env):
        observation_space, action_space = space, Discrete(3)

        def reset(self, *, seed=None, options=None):
            return np.zeros(space.shape, space.dtype), {}

        def step(self, action):
            values = np.full(space.shape, action + 1, space.dtype)
            observation = values, values.tolist(), values.astype(np.float64)
            return observation[action], 0.0, False, False, {}

    envs, arrays = start_envs(MixedEnv, env_count=3)
    for actions in [0, 1, 2], [0, 0, 0], [2, 1, 0]:
        arrays["action"][:] = actions
        envs.step(arrays, arrays)
        assert [set(row.ravel().tolist()) for row in arrays["obs"]] == [{a + 1} for a in actions]


class SameStepEnv(VectorEnv):
    """Resets in the step that ends its episodes, which return 3, and declares no autoreset mode."""

    single_observation_space, single_action_space = Box(0, 255, (20, 20, 1), np.uint8), Discrete(2)

    def __init__(self, num_envs, final_key="final_obs", pixel=0, metadata=None):
        self.num_envs, self.final_key, self.metadata = num_envs, final_key, metadata or {}
        self.images = np.full((num_envs, 20, 20, 1), pixel)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.images, {}

    def step(self, actions):
        self.step_count += 1
        done = np.full(self.num_envs, self.step_count % 3 == 0)
        info = {self.final_key: self.images} if self.final_key and done.any() else {}
        return self.images, np.ones(self.num_envs), done, np.zeros_like(done), info


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_undeclared_same_step_mode_is_inferred_from_info(key):
    run = fit_small_run(SameStepEnv, env_kwargs={"final_key": key}, steps=96, encoder="mlp")
    assert run.return_mean == 3


def test_undeclared_mode_with_done_flag_in_presumed_reset_step_is_an_error(start_envs):
    class OneStepEnv(SameStepEnv):
        def step(self, actions):
            done = np.ones(self.num_envs, bool)
            return self.images, np.zeros(self.num_envs), done, ~done, {}

    envs, arrays = start_envs(OneStepEnv)
    envs.step(arrays, arrays)
    with pytest.raises(RunError, match=r"step 2: .*done flag.*autoreset_mode"):
        envs.step(arrays, arrays)


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": "SameStep"}])
def test_undeclared_mode_is_reported_at_startup(monkeypatch, metadata):
    messages = []
    monkeypatch.setattr(probe.log, "warning", lambda message, *_: messages.append(message))
    resolve_env(SameStepEnv, {"metadata": metadata})
    assert any("autoreset_mode" in message for message in messages) == (not metadata)


def test_undeclared_same_step_mode_without_final_obs_is_an_error():
    with pytest.raises(RunError, match=r"step 4: .*reward .*autoreset_mode"):
        fit_small_run(SameStepEnv, env_kwargs={"final_key": ""}, steps=96, encoder="mlp")


def test_invalid_autoreset_mode_is_rejected():
    with pytest.raises(OptionError, match=r"autoreset_mode must be .* not 'same'"):
        resolve_env(SameStepEnv, {"metadata": {"autoreset_mode": "same"}})


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"final_key": ""}, "step 4: .*autoreset_mode"), ({"pixel": 0.5}, "float64 .* uint8")],
)
def test_errors_are_reported_with_tensor_buffers(device, kwargs, message):
    env = resolve_env(SameStepEnv, kwargs)
    envs, tensors = env.backends["gymnasium"](2), allocate_tensors(env.spec.fields, 2, device)

    def run_steps():
        envs.reset(generate_seeds(0, 2), tensors)
        for _ in range(4):
            envs.step(tensors, tensors)
        envs.flush_steps()

    with pytest.raises(RunError, match=message):
        run_steps()


def test_outputs_that_require_grad_are_detached(start_envs):
    class DifferentiableEnv(CounterEnv):
        def step(self, action):
            value = torch.ones(1, requires_grad=True) * 2
            return value, value.sum(), False, True, {"value": value}

    envs, arrays = start_envs(DifferentiableEnv)
    envs.step(arrays, arrays)
    assert arrays["reward"].tolist() == arrays["final_obs"][:, 0].tolist() == [2, 2]
