"""Masks from an `action_masks()` method."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import fit_small_run
from toy_envs import CounterEnv

import asyncrl
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.results.evaluation import evaluate
from asyncrl.spec import ACTION_MASK, FINAL_PREFIX


class MaskMethodEnv(CounterEnv):
    """Only the action `step count % 3` is valid, and only that is rewarded."""

    def action_masks(self):
        return np.arange(3) == self.count[0] % 3

    def step(self, action):
        reward = float(self.action_masks()[action])
        observation, _, *flags = super().step(action)
        return observation, reward, *flags


class BatchMaskEnv(SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([CounterEnv] * num_envs)

    def action_masks(self):
        return np.arange(3) == np.stack([env.count for env in self.envs]) % 3


class ListFlagsEnv(BatchMaskEnv):
    def step(self, actions):
        observations, rewards, terminated, truncated, info = super().step(actions)
        return observations, rewards, terminated.tolist(), truncated.tolist(), info


def make_wrapped_env():
    return wrappers.TimeLimit(MaskMethodEnv(), 2)


def make_vector_env(num_envs, mode):
    envs = SyncVectorEnv([make_wrapped_env] * num_envs, autoreset_mode=mode)
    return wrappers.vector.ClipReward(envs, 0, 1)


@pytest.mark.parametrize("make_env", [MaskMethodEnv, make_wrapped_env, BatchMaskEnv, ListFlagsEnv])
def test_step_writes_mask_from_method(start_envs, make_env):
    envs, arrays = start_envs(make_env)
    assert arrays[ACTION_MASK].tolist() == [[True, False, False]] * 2
    envs.step(arrays, arrays)
    assert arrays[ACTION_MASK].tolist() == [[False, True, False]] * 2


def test_truncation_writes_final_mask_and_mask_after_reset(start_envs):
    envs, arrays = start_envs(make_wrapped_env)
    for _ in range(2):
        envs.step(arrays, arrays)
    assert arrays[FINAL_PREFIX + ACTION_MASK].tolist() == [[False, False, True]] * 2
    assert arrays[ACTION_MASK].tolist() == [[True, False, False]] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_training_on_vector_env_takes_only_valid_actions(mode):
    run = fit_small_run(lambda num_envs: make_vector_env(num_envs, mode), steps=96)
    assert run.return_mean == 2


def test_training_evaluation_and_agent_take_only_valid_actions():
    assert fit_small_run(make_wrapped_env, steps=96).return_mean == 2
    assert evaluate("run", env=make_wrapped_env, episodes=4, workers=1).returns == [2] * 4
    agent, observation = asyncrl.load("run"), np.zeros(1, np.float32)
    assert {agent.act(observation, action_masks=np.arange(3) == 2) for _ in range(20)} == {2}
    with pytest.raises(ValueError, match="action_masks="):
        agent.act(observation, info={})


def test_mask_of_wrong_size_is_rejected():
    class WrongSizeEnv(CounterEnv):
        def action_masks(self):
            return [True] * 5

    with pytest.raises(OptionError, match="has 5 entries, and the actions have 3 choices"):
        resolve_env(WrongSizeEnv, {})


def test_run_that_was_trained_without_mask_keeps_its_spec():
    stored = resolve_env(CounterEnv, {}).spec
    assert (
        resolve_env(MaskMethodEnv, {}).with_stored_spec(stored).backends["gymnasium"](1).spec
        == stored
    )
    with pytest.raises(OptionError, match="spaces are not those"):
        resolve_env(MaskMethodEnv, {}).with_stored_spec(replace(stored, actions={}))
