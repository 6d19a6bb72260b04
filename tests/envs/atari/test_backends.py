"""The emulator as a backend of the trainer."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from asyncrl.envs.adapters.ale_env import AleVecEnv
from asyncrl.envs.atari.backends import create_envs, get_emulator_backends
from asyncrl.envs.atari.settings import Settings
from asyncrl.envs.atari.simulator import make_simulator
from asyncrl.envs.atari.state import CONSOLE_DTYPE
from asyncrl.spec import DONE, LIFE_LOST, TERMINATED, TRUNCATED, allocate_arrays


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [
        ("pong", {"max_num_frames_per_episode": 200}),
        ("breakout", {}),
        ("breakout", {"life_fire_steps": 2}),
        ("enduro", {"max_num_frames_per_episode": 203}),
        ("seaquest", {"max_num_frames_per_episode": 200, "maxpool": False}),
        # Every reset of Assault differs, and Ice Hockey carries RAM across episodes.
        ("assault", {"max_num_frames_per_episode": 90, "frameskip": 1}),
        ("ice_hockey", {"max_num_frames_per_episode": 300, "frameskip": 3}),
    ],
)
def test_native_backend_matches_ale_vec_env(game, kwargs):
    kwargs = {"game": game, "frameskip": 4, "noop_max": 0} | kwargs
    env_factory = pickle.loads(pickle.dumps(get_emulator_backends(kwargs)["native"]))
    envs, reference, rng = env_factory(2), AleVecEnv(2, **kwargs), np.random.default_rng(0)
    assert envs.spec == reference.spec
    actual, expected = allocate_arrays(envs.spec.fields, 2), allocate_arrays(envs.spec.fields, 2)
    envs.reset(np.arange(2, dtype=np.uint64), actual)
    reference.reset(np.arange(2, dtype=np.uint64), expected)
    seen_flags = set()
    for _ in range(300):
        expected["final_obs"][expected["done_flags"] != TRUNCATED] = 0
        for name in actual:
            np.testing.assert_array_equal(actual[name], expected[name], name)
        actual["action"][:] = expected["action"][:] = rng.integers(3, size=2)
        actual["final_obs"][:] = 0
        envs.step(actual, actual)
        reference.step(expected, expected)
        seen_flags.update(actual["done_flags"].tolist())
    assert seen_flags == ({0, LIFE_LOST, TERMINATED} if game == "breakout" else {0, TRUNCATED})


@pytest.mark.parametrize("probability", [0.0, 0.25, 1.0])
def test_sticky_actions_are_sampled_per_frame(probability):
    kwargs = {"noop_max": 0, "use_fire_reset": False, "channels_last": True}
    settings = Settings("pong", frameskip=2, repeat_action_probability=probability, **kwargs)
    envs, arrays = create_envs(settings, "cpu", 1), allocate_arrays(settings.spec.fields, 1)
    envs.reset(np.zeros(1, np.uint64), arrays)
    repeat_count = 0
    for _ in range(600):
        previous_inputs = envs.states["console"]["last_action_inputs"].item()
        arrays["action"][:] = previous_inputs == 0
        envs.step(arrays, arrays)
        repeat_count += envs.states["console"]["last_action_inputs"].item() == previous_inputs
    assert repeat_count / 600 == pytest.approx(probability**2, abs=0.03)


def test_cached_resets_match_emulated_resets():
    uncached = Settings("breakout", noop_max=4, max_num_frames_per_episode=40, channels_last=True)
    observation_sets = []
    for settings in uncached, replace(uncached, cached_resets=True):
        envs, arrays = create_envs(settings, "cpu", 24), allocate_arrays(settings.spec.fields, 24)
        envs.reset(np.arange(24, dtype=np.uint64), arrays)
        arrays["action"][:] = 2
        for _ in range(19):  # one full episode of 10 steps, and all but the last step of the next
            envs.step(arrays, arrays)
        assert not (arrays["done_flags"] & DONE).any()
        observation_sets.append({observation.tobytes() for observation in arrays["obs"]})
    assert observation_sets[0] == observation_sets[1]
    assert len(observation_sets[0]) == 3


def test_state_without_frame_buffers_is_under_2_kb():
    state = make_simulator(Settings("pong", obs_type="ram")).initial_state
    assert state.itemsize - CONSOLE_DTYPE["frame_buffers"].itemsize < 2048


@pytest.mark.parametrize(
    ("kwargs", "expected_reason"),
    [
        ({"game": "adventure"}, "unknown emulated game 'adventure'"),
        ({"img_width": 200}, "img_width must be an integer from 20 to 160, not 200"),
        ({"thread_affinity_offset": 1}, "thread_affinity_offset"),
    ],
)
def test_get_emulator_backends_returns_reason_for_unsupported_settings(kwargs, expected_reason):
    assert expected_reason in get_emulator_backends({"game": "pong"} | kwargs)


def test_get_emulator_backends_does_not_import_numba():
    code = (
        "import sys; from asyncrl.envs.atari.backends import get_emulator_backends;"
        "assert get_emulator_backends({'game': 'pong'})['native'];"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
