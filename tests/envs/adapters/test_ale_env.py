"""Atari on ale-py and on EnvPool."""

from importlib.util import find_spec

import numpy as np
import pytest

from asyncrl.envs.atari.palette import LUMA
from asyncrl.envs.factory import resolve_env
from asyncrl.learner.episode_stats import ReturnAccumulator
from asyncrl.spec import DONE, LIFE_LOST, TERMINATED, TRUNCATED, allocate_arrays

requires_envpool = pytest.mark.skipif(not find_spec("envpool"), reason="needs the envpool extra")


def test_atari_autoresets_in_same_step_and_skips_frames_once(start_envs):
    settings = {"max_num_frames_per_episode": 40, "noop_max": 0, "use_fire_reset": False}
    envs, arrays = start_envs("ALE/Pong-v5", **settings)
    done_flags, initial_observations = [], arrays["obs"].copy()
    for _ in range(20):
        envs.step(arrays, arrays)
        done_flags.append(arrays["done_flags"][0])
    assert done_flags == ([0] * 9 + [TRUNCATED]) * 2
    assert envs.spec.frames_per_step == 4
    assert np.array_equal(arrays["obs"], initial_observations)
    assert arrays["final_obs"].all(axis=-1).any()  # a full frame stack, unlike the initial one


@pytest.mark.parametrize(("env_id", "expected"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_atari_id_sets_sticky_action_probability(env_id, expected):
    settings = resolve_env(env_id, {}).backends["gymnasium"].keywords
    assert settings["repeat_action_probability"] == expected


@pytest.mark.parametrize("backend", ["gymnasium", pytest.param("envpool", marks=requires_envpool)])
def test_episode_return_spans_lives_and_is_unclipped(start_envs, backend):
    envs, arrays = start_envs("ALE/SpaceInvaders-v5", backend, env_count=1)
    arrays["action"][:] = 1  # fire
    rewards, done_flags = [0.0], [TERMINATED]
    while len(done_flags) == 1 or not done_flags[-1] & DONE:
        envs.step(arrays, arrays)
        rewards.append(arrays["reward"][0])
        done_flags.append(arrays["done_flags"][0])
    assert (done_flags.count(LIFE_LOST), done_flags[-1] & TERMINATED) == (2, TERMINATED)
    assert max(rewards) > 1
    returns = ReturnAccumulator(1).update(slice(1), np.c_[rewards], np.c_[done_flags])
    assert returns[-1, 0] == sum(rewards)


BACKENDS = ["native", "gymnasium", pytest.param("envpool", marks=requires_envpool)]


def run_steps(envs, arrays, step_count, action=0):
    """Repeat `action`, and return the [step_count, B] done flags."""
    arrays["action"][:] = action
    done_flags = []
    for _ in range(step_count):
        envs.step(arrays, arrays)
        done_flags.append(arrays["done_flags"].copy())
    return np.array(done_flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "kwargs"),
    [
        ("native", {}),
        ("gymnasium", {}),
        ("gymnasium", {"difficulty": 0}),
        pytest.param("envpool", {}, marks=requires_envpool),
    ],
)
def test_fire_starts_every_life_of_consecutive_episodes(start_envs, backend, kwargs):
    """Sticky actions drop the reset's single FIRE frame in a quarter of the episodes."""
    envs, arrays = start_envs("ALE/Breakout-v5", backend, env_count=4, **kwargs)
    for done_flags in run_steps(envs, arrays, 270).T:  # an untouched ball is lost in 25 steps
        assert done_flags[done_flags > 0][:10].tolist() == ([LIFE_LOST] * 4 + [TERMINATED]) * 2


@pytest.mark.slow
def test_sticky_actions_do_not_cancel_fire(start_envs):
    envs, arrays = start_envs("ALE/Breakout-v5", "native", env_count=64)
    assert run_steps(envs, arrays, 400)[-30:].any(axis=0).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kwargs", [{"fire_each_life": False}, {"protocol_version": 1}])
def test_game_waits_for_the_agent_without_fire_each_life(start_envs, backend, kwargs):
    envs, arrays = start_envs("BreakoutNoFrameskip-v4", backend, env_count=1, **kwargs)
    assert np.count_nonzero(run_steps(envs, arrays, 100)) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_fire_does_not_depend_on_life_loss_flag(start_envs, backend):
    envs, arrays = start_envs("BreakoutNoFrameskip-v4", backend, env_count=1, life_loss=False)
    assert set(run_steps(envs, arrays, 140)[:, 0]) == {0, TERMINATED}


@pytest.mark.parametrize("kwargs", [{}, {"maxpool": False, "frameskip": 3, "img_width": 64}])
def test_sequential_env_matches_vector_env(start_envs, kwargs):
    kwargs = {"noop_max": 0, "env_count": 1} | kwargs
    envs, actual = start_envs("BreakoutNoFrameskip-v4", "gymnasium", difficulty=0, **kwargs)
    reference, expected = start_envs("BreakoutNoFrameskip-v4", "gymnasium", **kwargs)
    seen_flags = set()
    for action in np.random.default_rng(0).integers(4, size=350):
        np.testing.assert_allclose(actual["obs"].astype(int), expected["obs"], atol=1)
        assert run_steps(envs, actual, 1, action) == run_steps(reference, expected, 1, action)
        assert actual["reward"] == expected["reward"]
        seen_flags.add(actual["done_flags"].item())
    assert seen_flags == {0, LIFE_LOST, TERMINATED}


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "Breakout-v4"])
def test_rendered_screens_show_the_observed_game(env_id):
    env = resolve_env(env_id, {"img_height": 210, "img_width": 160, "maxpool": False})
    envs, arrays = env.backends["gymnasium"](1, render=True), allocate_arrays(env.spec.fields, 1)
    envs.reset(np.ones(1, np.uint64), arrays)
    for _ in range(80):
        run_steps(envs, arrays, 1)
        assert np.array_equal((envs.screens @ LUMA).round(), arrays["obs"][..., -1])
