"""An Atari id and its keywords are trained as the MDP that `gymnasium.make` creates."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward

from asyncrl.envs.atari.palette import LUMA
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.spec import TRUNCATED

ENV_ID = "CustomAtari-v0"
UNPROCESSED = {
    "img_height": 210, "img_width": 160, "maxpool": False, "noop_max": 0, "use_fire_reset": False,
}  # fmt: skip


@pytest.fixture
def register_env():
    def register(kwargs, **options):
        gymnasium.register(ENV_ID, "ale_py.env:AtariEnv", kwargs=kwargs, **options)

    yield register
    del gymnasium.registry[ENV_ID]


def get_episode_length(envs, arrays):
    for length in range(1, 100):
        envs.step(arrays, arrays)
        if arrays["done_flags"][0] == TRUNCATED:
            return length
    return None


def test_id_with_ram_observations_keeps_them_and_its_time_limit(register_env, start_envs):
    kwargs = {"game": "breakout", "obs_type": "ram", "mode": 8, "difficulty": 1, "frameskip": 2}
    register_env(kwargs, max_episode_steps=10)
    envs, arrays = start_envs(ENV_ID, env_count=1)
    assert np.array_equal(arrays["obs"][0], gymnasium.make(ENV_ID).reset(seed=0)[0])
    assert get_episode_length(envs, arrays) == 10


@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize("variant", [{"mode": 4}, {"difficulty": 1}, {"frameskip": 2}])
def test_screens_match_the_original_env(register_env, start_envs, variant, is_registered):
    base = {"game": "breakout", "repeat_action_probability": 0.0}
    register_env(base | variant if is_registered else base)
    kwargs = {} if is_registered else variant
    envs, arrays = start_envs(ENV_ID, "gymnasium", env_count=1, **kwargs, **UNPROCESSED)
    original_env = gymnasium.make(ENV_ID, **kwargs)
    original_env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=40):
        arrays["action"][:] = action
        envs.step(arrays, arrays)
        expected = (original_env.step(action)[0] @ LUMA).round()
        assert np.array_equal(arrays["obs"][0, ..., -1], expected)


@pytest.mark.parametrize("frameskip", [1, 3, (2, 5)])
def test_max_episode_steps_counts_steps(register_env, start_envs, frameskip):
    register_env({"game": "pong", "frameskip": frameskip}, max_episode_steps=10)
    envs, arrays = start_envs(ENV_ID, env_count=1)
    assert [get_episode_length(envs, arrays) for _ in range(2)] == [10, 10]


def test_id_without_keywords_has_the_defaults_of_atari_env(register_env):
    register_env({"game": "pong"})
    settings = resolve_env(ENV_ID, {}).backends["gymnasium"].keywords
    assert settings["repeat_action_probability"] == 0.25
    assert settings["max_num_frames_per_episode"] > 108_000


def test_additional_wrappers_replace_the_preprocessing(register_env, start_envs):
    wrapper = ClipReward.wrapper_spec(min_reward=7, max_reward=8)
    register_env({"game": "pong"}, additional_wrappers=(wrapper,))
    envs, arrays = start_envs(ENV_ID, env_count=1)
    envs.step(arrays, arrays)
    assert (arrays["reward"], arrays["obs"].shape) == (7, (1, 210, 160, 3))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "expected"),
    [
        ("Pong-v4", {}, {2, 3, 4}),
        ("ALE/Pong-v5", {"frameskip": [5, 7]}, {5, 6}),
        ("PongNoFrameskip-v4", {"difficulty": 1}, {4}),
    ],
)
def test_frames_per_step(start_envs, env_id, kwargs, expected):
    envs, arrays = start_envs(env_id, env_count=1, **kwargs)
    frame_numbers = []
    for _ in range(40):
        envs.step(arrays, arrays)
        frame_numbers.append(envs._env._envs[0].env.ale.getEpisodeFrameNumber())
    assert set(np.diff(frame_numbers)) == expected


def test_protocol_1_ignores_the_variant_of_the_id(register_env):
    kwargs = {"game": "breakout", "obs_type": "ram", "mode": 8, "frameskip": (2, 5)}
    register_env(kwargs, max_episode_steps=10)
    expected = resolve_env("BreakoutNoFrameskip-v4", {"fire_each_life": False})
    env = resolve_env(ENV_ID, {"protocol_version": 1})
    assert env.backends["gymnasium"].keywords == expected.backends["gymnasium"].keywords


@pytest.mark.parametrize(
    ("env_id", "kwargs", "reason"),
    [("Pong-v4", {}, "random frameskip"), ("ALE/Breakout-v5", {"mode": 4}, "mode=4")],
)
def test_emulator_is_refused_for_settings_that_it_lacks(env_id, kwargs, reason):
    with pytest.raises(OptionError, match=reason):
        resolve_env(env_id, kwargs).select_backend("native", False)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"mode": 5}, {"difficulty": 9}, {"frameskip": 0}, {"frameskip": [4, 2]}, {"stack_num": 0},
        {"repeat_action_probability": 2}, {"obs_type": "color"}, {"game": "pang"},
        {"maxpool": "false"}, {"protocol_version": 3}, {"max_episode_steps": 0},
    ],
)  # fmt: skip
def test_invalid_keyword_error_names_the_keyword(kwargs):
    with pytest.raises(OptionError, match=str(*kwargs)):
        resolve_env("ALE/Breakout-v5", kwargs)
