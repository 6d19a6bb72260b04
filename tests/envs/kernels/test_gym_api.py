"""The Gymnasium adapters: autoreset modes, seeds, partial resets and argument validation."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_simulators import NO_OP, TERMINATE, make_counter

from asyncrl.envs.kernels.gym_api import KernelEnv, KernelVectorEnv
from asyncrl.errors import OptionError


def test_render_returns_latest_image_observation():
    env = KernelEnv("asyncrl.envs.maze:make_simulator", "rgb_array", level="object_locations_small")
    env.reset(seed=0)
    np.testing.assert_array_equal(env.step(0)[0], env.render())
    envs = KernelVectorEnv("asyncrl.envs.maze:make_simulator", 2, render_mode="rgb_array")
    np.testing.assert_array_equal(envs.reset(seed=0)[0], envs.render())


@pytest.mark.parametrize("actions", [[NO_OP, TERMINATE], [NO_OP, NO_OP, NO_OP]])
def test_single_env_returns_final_observation_when_done(actions):
    env = KernelEnv(make_counter)
    initial_obs, _ = env.reset(seed=0)
    *_, (final_obs, reward, terminated, truncated, _) = map(env.step, actions)
    assert final_obs.tolist() == [len(actions), initial_obs[1]]
    assert reward == len(actions)
    assert (terminated, truncated) == (TERMINATE in actions, TERMINATE not in actions)
    assert initial_obs[0] == 0  # `step` did not overwrite it


@pytest.mark.parametrize("action", [2, -1, 0.5, None, [0, 1]])
def test_single_env_rejects_invalid_action(action):
    env = KernelEnv(make_counter)
    env.reset()
    with pytest.raises(ValueError, match="action"):
        env.step(action)


def test_vector_env_rejects_step_before_reset():
    with pytest.raises(gymnasium.error.ResetNeeded):
        KernelVectorEnv(make_counter).step([NO_OP])


@pytest.mark.parametrize(
    "kwargs",
    [
        {"device": "tpu"},
        {"num_envs": 0},
        {"num_envs": 2.5},
        {"num_envs": "two"},
        {"render_mode": "rgb_array"},
        {"autoreset_mode": "Never"},
    ],
)
def test_vector_env_error_names_invalid_argument_value(kwargs):
    with pytest.raises(OptionError, match=str(*kwargs.values())):
        KernelVectorEnv(make_counter, **kwargs)


def test_vector_env_autoresets_in_same_step_and_reports_final_observations():
    envs = KernelVectorEnv(make_counter, 2, path=("count",), autoreset_mode="SameStep")
    assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    initial_obs, _ = envs.reset(seed=0)
    assert envs.step([NO_OP, NO_OP])[-1] == {}
    obs, _, terminated, truncated, info = envs.step([NO_OP, TERMINATE])
    assert obs["count"][:, 0].tolist() == [2, 0]
    assert terminated.tolist() == info["_final_obs"].tolist() == [False, True]
    assert not truncated.any()
    assert info["final_obs"][0] is None
    assert info["final_obs"][1]["count"].tolist() == [2, initial_obs["count"][1, 1]]


def test_vector_env_seeds_are_reproducible_and_consecutive_seeds_share_no_stream():
    envs = KernelVectorEnv(make_counter, 50)
    episode_ids = [envs.reset(seed=seed)[0][:, 1] for seed in (0, 0, 1)]
    np.testing.assert_array_equal(episode_ids[0], episode_ids[1])
    assert (episode_ids[0][1:] == episode_ids[2][:-1]).mean() < 0.2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_mode_matches_sync_vector_env(mode):
    envs = KernelVectorEnv(make_counter, 5, autoreset_mode=mode)
    reference = SyncVectorEnv([partial(KernelEnv, make_counter)] * 5, autoreset_mode=mode)
    assert envs.metadata["autoreset_mode"] is mode
    seeds, rng = [3, 1, 4, 1, 5], np.random.default_rng(0)
    np.testing.assert_array_equal(envs.reset(seed=seeds)[0], reference.reset(seed=seeds)[0])
    for _ in range(100):
        actions = (rng.random(5) < 0.3).astype(int)
        (obs, *outcomes, _), (expected_obs, *expected, _) = (
            envs.step(actions),
            reference.step(actions),
        )
        np.testing.assert_array_equal(obs[:, 0], expected_obs[:, 0])  # episode ids are random
        np.testing.assert_array_equal(outcomes, expected)
        mask = rng.random(5) < 0.1
        if mode is AutoresetMode.DISABLED:
            mask |= outcomes[1] | outcomes[2]
        if mask.any():
            obs, expected_obs = (
                e.reset(options={"reset_mask": mask})[0] for e in (envs, reference)
            )
            np.testing.assert_array_equal(obs[:, 0], expected_obs[:, 0])


def test_default_mode_returns_final_observation_then_starts_next_episode():
    envs = KernelVectorEnv(make_counter, 2)
    same_step_envs = KernelVectorEnv(make_counter, 2, autoreset_mode=AutoresetMode.SAME_STEP)
    initial_obs, _ = envs.reset(seed=0)
    same_step_envs.reset(seed=0)
    obs, *_, info = envs.step([NO_OP, TERMINATE])
    assert obs[1].tolist() == info["final_obs"][1].tolist() == [1, initial_obs[1, 1]]
    assert info["final_obs"].dtype == obs.dtype  # `NumpyToTorch` cannot convert an object array
    obs, rewards, terminated, _, _ = envs.step([NO_OP, TERMINATE])
    assert obs[1].tolist() == same_step_envs.step([NO_OP, TERMINATE])[0][1].tolist()
    assert rewards.tolist() == [2, 0] and not terminated.any()


def test_disabled_mode_rejects_step_of_done_env():
    envs = KernelVectorEnv(make_counter, 2, autoreset_mode=AutoresetMode.DISABLED)
    envs.reset()
    envs.step([NO_OP, TERMINATE])
    with pytest.raises(gymnasium.error.ResetNeeded, match="env 1 is done"):
        envs.step([NO_OP, NO_OP])


def test_caller_owns_returned_arrays():
    envs = KernelVectorEnv(make_counter, 2)
    envs.reset(seed=0)
    obs, *_, info = envs.step([NO_OP, TERMINATE])
    expected_obs, obs[:] = obs.copy(), 99
    current_obs, _ = envs.reset(options={"reset_mask": np.array([False, False])})
    np.testing.assert_array_equal(current_obs, expected_obs)
    for _ in range(3):
        envs.step([TERMINATE, TERMINATE])
    np.testing.assert_array_equal(info["final_obs"][1], expected_obs[1])


@pytest.mark.parametrize("seed", [np.array([7, 8, 9]), [None, 8, None], np.array([8])])
def test_partial_reset_seeds_only_selected_envs(seed):
    envs = KernelVectorEnv(make_counter, 3)
    envs.reset(seed=0)
    expected = envs.step([NO_OP] * 3)[0]
    expected[1] = KernelEnv(make_counter).reset(seed=8)[0]
    obs, _ = envs.reset(seed=seed, options={"reset_mask": np.array([False, True, False])})
    np.testing.assert_array_equal(obs, expected)


def test_numpy_integer_seed_equals_int_and_applies_to_partial_reset():
    envs = KernelVectorEnv(make_counter, 2)
    expected, _ = envs.reset(seed=5)
    assert data_equivalence(envs.reset(seed=np.int64(5))[0], expected)
    previous, _ = envs.reset(seed=6)
    obs, _ = envs.reset(seed=5, options={"reset_mask": np.array([False, True])})
    np.testing.assert_array_equal(obs, [previous[0], expected[1]])


@pytest.mark.parametrize("seed", [[1, 2, 3], [1, -1], [1, 0.5], "one", -1])
def test_invalid_seed_is_rejected(seed):
    with pytest.raises(ValueError, match="seed must"):
        KernelVectorEnv(make_counter, 2).reset(seed=seed)


@pytest.mark.parametrize("mask", [np.array([0, 1]), np.array([True]), True])
def test_invalid_reset_mask_is_rejected(mask):
    with pytest.raises(ValueError, match=r"dtype bool and shape \(2,\)"):
        KernelVectorEnv(make_counter, 2).reset(options={"reset_mask": mask})


def test_partial_reset_requires_previous_reset():
    with pytest.raises(gymnasium.error.ResetNeeded):
        KernelVectorEnv(make_counter, 2).reset(options={"reset_mask": np.array([True, False])})
