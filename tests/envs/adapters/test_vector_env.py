"""Users' Gymnasium vector envs."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import SMALL_OPTIONS, create_test_trainer, read_metrics
from toy_envs import CounterEnv, InfoEmittingEnv, NoiseEnv

import asyncrl
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.errors import OptionError, RunError
from asyncrl.spec import SKIPPED, TRUNCATED
from asyncrl.utils.tensors import allocate_tensors


def make_vector_env(make_env, autoreset_mode, num_envs):
    return SyncVectorEnv([make_env] * num_envs, autoreset_mode=autoreset_mode)


class TensorCounterEnv(VectorEnv):
    """Imitates a GPU simulator: tensor inputs and outputs, same-step autoreset, reused buffers."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Dict(step_count=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Box(2, 4, (2,))

    def __init__(self, num_envs, device="cpu", has_final_obs=True, reward=1.0):
        self.num_envs, self.has_final_obs, self.reward = num_envs, has_final_obs, reward
        self.step_counts = torch.zeros(num_envs, 1, device=device)

    def reset(self, *, seed=None, options=None):
        return {"step_count": self.step_counts.zero_()}, {}

    def step(self, actions):
        assert actions.device == self.step_counts.device
        assert ((actions >= 2) & (actions <= 4)).all()
        variable = torch.ones((), requires_grad=True)  # an env may use autograd
        self.step_counts += torch.autograd.grad(variable * 1, variable)[0].item()
        done = self.step_counts[:, 0] == 3
        info = {"final_obs": {"step_count": self.step_counts.clone()}} if self.has_final_obs else {}
        info["height"] = self.step_counts[:, 0].clone()
        self.step_counts[done] = 0
        rewards, terminated = done * 0 + self.reward, torch.zeros_like(done)
        return {"step_count": self.step_counts}, rewards, terminated, done, info


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_step_flags_reset_only_steps_as_skipped(start_envs, autoreset_mode):
    def make_env():  # in same-step mode, SyncVectorEnv itself loses a final array that is reused
        return gymnasium.wrappers.TransformObservation(CounterEnv(), np.copy, None)

    envs, arrays = start_envs(partial(make_vector_env, make_env, autoreset_mode))
    observations, final_observations = [], []
    while len(observations) < 6:
        observation = arrays["obs"][0, 0]
        envs.step(arrays, arrays)
        if not arrays["done_flags"][0] & SKIPPED:
            observations.append(observation)
        if arrays["done_flags"][0] == TRUNCATED:
            final_observations.append(arrays["final_obs"][0, 0])
    assert (observations, final_observations) == ([0, 1, 2, 0, 1, 2], [3, 3])


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_returns_steps_and_info_match_single_env(autoreset_mode):
    class SmallInfoEnv(InfoEmittingEnv):
        def step(self, action):
            *results, info = super().step(action)
            return *results, info | {"blob": np.zeros(3)}

    env = partial(make_vector_env, SmallInfoEnv, autoreset_mode)
    run = asyncrl.fit(env, mode="serial", steps=240, device="cpu", **SMALL_OPTIONS)
    records = read_metrics(run.dir)
    assert run.return_mean == 3
    assert records[-1]["steps"] // 3 - records[-1]["episodes"] in (0, 1, 2)  # some are unfinished
    assert {record["final_info/age"] for record in records if "final_info/age" in record} == {3}
    assert records[0]["info/age"] == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
@pytest.mark.parametrize("mask_location", ["observation", "info"])
def test_training_respects_masks(autoreset_mode, mask_location, capsys):
    make_env = partial(NoiseEnv, masked=mask_location, length=5)
    env = partial(make_vector_env, make_env, autoreset_mode)
    with create_test_trainer(env, core="lstm") as (learner, sampler):
        for _ in range(4):
            learner.run_iteration(sampler)
    assert learner.episodes.count >= 20
    assert "Restarting" not in capsys.readouterr().out


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
@pytest.mark.parametrize("mask_location", ["observation", "info"])
def test_step_writes_final_mask_at_truncation(start_envs, autoreset_mode, mask_location):
    class StepCountMaskEnv(NoiseEnv):
        def observe(self):
            observation, _ = super().observe()
            self.mask = np.int8([1, *(np.arange(3) == self.age)])
            mask = {"action_mask": self.mask}
            if mask_location == "observation":
                return observation | mask, {}
            return observation, mask

    make_env = partial(StepCountMaskEnv, masked=mask_location, length=2)
    envs, arrays = start_envs(partial(make_vector_env, make_env, autoreset_mode))
    for _ in range(2):
        envs.step(arrays, arrays)
    assert arrays["final_obs.action_mask"].tolist() == [[1, 0, 0, 1]] * 2


def test_shards_autoreset_independently(start_envs):
    episode_lengths = iter([1, 2, 3])  # `resolve_env` consumes the first

    def make_shard():
        make_env = partial(CounterEnv, next(episode_lengths))
        return make_vector_env(make_env, AutoresetMode.NEXT_STEP, 2)

    envs, arrays = start_envs(make_shard, env_count=4)
    for _ in range(3):
        envs.step(arrays, arrays)
    assert (arrays["done_flags"] & (SKIPPED | TRUNCATED)).tolist() == [SKIPPED] * 2 + [
        TRUNCATED
    ] * 2
    assert arrays["final_obs"][:, 0].tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize(("has_final_obs", "expected_final"), [(True, 3), (False, 2)])
def test_step_writes_tensors_to_step_buffer_on_their_device(device, has_final_obs, expected_final):
    resolved_env = resolve_env(TensorCounterEnv, {"device": device, "has_final_obs": has_final_obs})
    assert next(iter(resolved_env.backends)) == ("cuda" if device == "cuda" else "gymnasium")
    envs = resolved_env.backends["gymnasium"](4)
    step_buffer = allocate_tensors(resolved_env.spec.fields, 4, device)
    envs.reset(generate_seeds(0, 4), step_buffer)
    for _ in range(3):
        envs.step(step_buffer, step_buffer)
    assert step_buffer["done_flags"].tolist() == [TRUNCATED] * 4
    assert step_buffer["obs.step_count"].tolist() == [[0]] * 4
    assert step_buffer["final_obs.step_count"].tolist() == [[expected_final]] * 4


def test_tensor_env_trains_and_reports_nan_reward(device):
    options = {"mode": "serial", "device": device, "steps": 96} | SMALL_OPTIONS
    run = asyncrl.fit(TensorCounterEnv, env_kwargs={"device": device}, **options)
    assert (run.return_mean, run.restarts) == (3, 0)
    assert read_metrics(run.dir)[0]["final_info/height"] == 3
    with pytest.raises(RunError, match="step 1: reward is NaN"):
        asyncrl.fit(TensorCounterEnv, env_kwargs={"device": device, "reward": np.nan}, **options)


@pytest.mark.slow
def test_training_solves_next_step_cartpole():
    env = partial(gymnasium.make_vec, "CartPole-v1", vectorization_mode="vector_entry_point")
    run = asyncrl.fit(env, mode="serial", device="cpu", target_return=300, steps=500_000)
    assert run.stopped_by == "target_return"


@pytest.mark.parametrize(
    "mode", ["serial", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("sync", "async"))]
)
def test_fixed_size_vector_env_is_replicated_to_env_count(mode):
    # cloudpickle pickles this module's functions and classes by name, and workers can import the
    # module only in an editable install. So `make_env` must not refer to them.
    def make_env():
        return SyncVectorEnv([CounterEnv] * 5, autoreset_mode=AutoresetMode.SAME_STEP)

    options = {"mode": mode, "device": "cpu", "rollout": 6, "steps": 180}
    options["workers"] = 1 if mode == "serial" else 2
    run = asyncrl.fit(make_env, envs=15, **options)
    assert (run.steps, run.return_mean) == (180, 3)
    with pytest.raises(OptionError, match=r"multiple of 5 .* vector env's size; try 15 or 20"):
        asyncrl.fit(make_env, envs=16, **options)


def test_id_with_only_vector_entry_point_trains():
    gymnasium.register("OnlyVector-v0", vector_entry_point=TensorCounterEnv)
    with create_test_trainer("OnlyVector-v0") as (learner, sampler):
        learner.run_iteration(sampler)
        assert learner.episodes.return_mean == 3
