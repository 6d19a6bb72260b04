"""Compares the emulator's Gymnasium envs with ale-py's.

Each observation shape compiles its own kernels, so the cases with other shapes are marked slow.
"""

import pickle
from copy import deepcopy

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from asyncrl.envs import registration  # noqa: F401
from asyncrl.envs.atari.games import get_env_id
from asyncrl.errors import OptionError

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_env_pair(make, game, *args, **kwargs):
    """Return the emulator's env and ale-py's reference env for `game`."""
    env_id = get_env_id(game)
    return [make(f"{namespace}/{env_id}", *args, **kwargs) for namespace in ("asyncrl", "ALE")]


def assert_results_equal(actual, expected):
    """Compare two return values of `reset` or `step`."""
    for actual_item, expected_item in zip(actual[:-1], expected[:-1], strict=True):
        np.testing.assert_array_equal(actual_item, expected_item)
    for key in "lives", "episode_frame_number", "frame_number":
        np.testing.assert_array_equal(actual[-1][key], expected[-1][key], key)


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        *mark_slow(
            {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False},
            {"episodic_life": True, "use_fire_reset": False, "full_action_space": True},
            {"life_loss_info": True, "max_num_frames_per_episode": 1001},
            {"grayscale": False, "img_height": 64, "img_width": 50, "stack_num": 2},
        ),
    ],
)
def test_vector_env_matches_ale(kwargs):
    kwargs = {"noop_max": 0, "repeat_action_probability": 0.0} | kwargs
    envs, reference = make_env_pair(gymnasium.make_vec, "space_invaders", 2, **kwargs)
    assert envs.observation_space == reference.observation_space
    assert envs.action_space == reference.action_space
    assert envs.metadata["autoreset_mode"] == reference.metadata["autoreset_mode"]
    assert_results_equal(envs.reset(seed=0), reference.reset(seed=0))
    envs.action_space.seed(0)
    done_count = 0
    for _ in range(500):
        actions = envs.action_space.sample()
        actual, expected = envs.step(actions), reference.step(actions)
        assert_results_equal(actual, expected)
        done_count += (actual[2] | actual[3]).sum()
        for i in np.flatnonzero(actual[-1].get("_final_obs", [])):
            np.testing.assert_array_equal(actual[-1]["final_obs"][i], expected[-1]["final_obs"][i])
    assert done_count > 0
    assert_results_equal(envs.reset(), reference.reset())


@pytest.mark.parametrize("obs_type", ["rgb", *mark_slow("grayscale", "ram")])
def test_single_env_matches_ale_through_truncation(obs_type):
    kwargs = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 222}
    env, reference = make_env_pair(
        gymnasium.make, "berzerk", obs_type=obs_type, render_mode="rgb_array", **kwargs
    )
    assert env.observation_space == reference.observation_space
    for seed in 0, None, 1:
        assert_results_equal(env.reset(seed=seed), reference.reset(seed=seed))
        for step in range(53):  # 2 steps past the end of the episode
            assert_results_equal(actual := env.step(step % 18), reference.step(step % 18))
        assert actual[3]
        np.testing.assert_array_equal(env.render(), reference.render())


def test_single_env_passes_check_env_and_supports_atari_preprocessing():
    check_env(gymnasium.make("asyncrl:asyncrl/Pong-v5").unwrapped, skip_render_check=True)
    pytest.importorskip("cv2")
    pair = make_env_pair(gymnasium.make, "breakout", frameskip=1, repeat_action_probability=0.0)
    env, reference = (gymnasium.wrappers.AtariPreprocessing(env, noop_max=0) for env in pair)
    assert_results_equal(env.reset(seed=0), reference.reset(seed=0))
    for step in range(20):
        assert_results_equal(env.step(step % 4), reference.step(step % 4))


@pytest.mark.parametrize("copy_env", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_ale_interface_of_a_copy_follows_only_that_copy(copy_env):
    """`AtariPreprocessing` reads its screens from `ale`, and ignores the observations."""
    env = gymnasium.make("asyncrl/Pong-v5")
    first_screen, _ = env.reset(seed=0)
    copied_env = copy_env(env)
    screens = [copied_env.step(2)[0] for _ in range(30)]
    assert np.array_equal(copied_env.unwrapped.ale.getScreenRGB(), screens[-1])
    assert np.array_equal(env.unwrapped.ale.getScreenRGB(), first_screen)
    assert not np.array_equal(screens[-1], first_screen)
    assert np.array_equal([env.step(2)[0] for _ in range(30)], screens)


@pytest.mark.slow
def test_noop_count_distribution_matches_ale():
    for envs in make_env_pair(gymnasium.make_vec, "breakout", 1, noop_max=5):
        envs.reset(seed=0)
        frame_numbers = [envs.reset()[1]["episode_frame_number"].item() for _ in range(200)]
        assert np.abs(np.bincount(frame_numbers) / 200 - [0, 0.4, 0.2, 0.2, 0.2]).max() < 0.12


@pytest.mark.parametrize(
    ("make", "kwargs"),
    [
        (gymnasium.make, {"obs_type": "stack"}),
        (gymnasium.make, {"obs_type": ["rgb"]}),
        (gymnasium.make, {"game": ["pong"]}),
        (gymnasium.make_vec, {"grayscale": "false"}),
        (gymnasium.make, {"frameskip": 0}),
        (gymnasium.make, {"frameskip": (2, 5)}),
        (gymnasium.make, {"mode": 3}),
        (gymnasium.make, {"repeat_action_probability": float("nan")}),
        (gymnasium.make, {"stack_num": 2}),
        (gymnasium.make_vec, {"autoreset_mode": "Never"}),
        (gymnasium.make_vec, {"continuous": True}),
        (gymnasium.make_vec, {"device": "tpu"}),
        (gymnasium.make_vec, {"frame_skip": 4}),
        (gymnasium.make_vec, {"num_envs": 0}),
    ],
)
def test_invalid_keyword_error_names_the_keyword(make, kwargs):
    with pytest.raises(OptionError, match=str(*kwargs)):
        make("asyncrl/Pong-v5", **kwargs)
