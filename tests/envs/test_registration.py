"""The registered envs under Gymnasium's and Stable-Baselines3's checkers and wrappers."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import vector
from stable_baselines3.common import env_checker, env_util

from asyncrl.errors import OptionError

MAZE, MINIGRID, PONG = (
    f"asyncrl:asyncrl/{name}" for name in ("dmlab_like", "MiniGrid-MemoryS7-v0", "Pong-v5")
)
SHORT_EPISODE_KWARGS = {
    MAZE: {},
    MINIGRID: {"max_steps": 9},
    PONG: {"max_num_frames_per_episode": 200},
}


@pytest.fixture(params=[MAZE, MINIGRID, pytest.param(PONG, marks=pytest.mark.slow)])
def env_id(request):
    return request.param


def step_until_done(envs):
    """Step with action 0 until an episode ends. Return the step count and the last result."""
    for step_count in range(1, 2000):
        result = envs.step(np.zeros(envs.num_envs, int))
        assert result[0] in envs.observation_space
        if (result[2] | result[3]).any():
            return step_count, result
    raise AssertionError("no episode ended")


@pytest.mark.filterwarnings("error")
def test_env_passes_gymnasium_checker(env_id):
    check_env(gymnasium.make(env_id).unwrapped)
    envs = gymnasium.make_vec(env_id, num_envs=3)
    assert envs.reset(seed=0)[0] in envs.observation_space
    assert envs.step(envs.action_space.sample())[0] in envs.observation_space


# MiniGrid's `image` has three dimensions, but contains categories.
@pytest.mark.filterwarnings("error", "ignore:.*observation (space )?image", "ignore:.*36x36")
def test_env_passes_stable_baselines3_checker(env_id):
    env_checker.check_env(gymnasium.make(env_id, render_mode="rgb_array"), skip_render_check=False)


def test_env_supports_stable_baselines3_make_vec_env(env_id):
    envs = env_util.make_vec_env(env_id, 2, seed=0)
    envs.reset()
    assert envs.step(np.array([0, 1]))[1].shape == (2,)
    assert envs.render().shape[2] == 3


@pytest.mark.slow
def test_vector_env_supports_normalization_and_episode_statistics(env_id):
    envs = gymnasium.make_vec(env_id, 2, **SHORT_EPISODE_KWARGS[env_id])
    envs = vector.RecordEpisodeStatistics(envs)
    if env_id == MINIGRID:  # `NormalizeObservation` takes no Dict space
        envs = vector.FlattenObservation(envs)
    envs = vector.DictInfoToList(vector.NormalizeReward(vector.NormalizeObservation(envs)))
    envs.reset(seed=0)
    step_count, (*_, infos) = step_until_done(envs)
    assert infos[0]["episode"]["l"] == step_count
    next_step_count, (*_, infos) = step_until_done(envs)
    assert infos[0]["episode"]["l"] == step_count == next_step_count - 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_supports_stateless_wrappers_and_partial_reset(env_id, mode):
    envs = gymnasium.make_vec(env_id, 2, autoreset_mode=mode, **SHORT_EPISODE_KWARGS[env_id])
    if mode is not AutoresetMode.SAME_STEP:  # Gymnasium's observation wrappers reject it
        envs = vector.FlattenObservation(envs)
    envs = vector.ClipReward(envs, -1, 1)
    initial_obs, _ = envs.reset(seed=np.array([1, 2]))
    _, (last_obs, *_) = step_until_done(envs)
    obs, _ = envs.reset(seed=[None, 2], options={"reset_mask": np.array([False, True])})
    rows, last_rows, initial_rows = (
        list(iterate(envs.observation_space, batch)) for batch in (obs, last_obs, initial_obs)
    )
    assert data_equivalence(rows, [last_rows[0], initial_rows[1]], exact=True)


@pytest.mark.slow
def test_minigrid_frame_matches_package_agent_view():
    name = "MiniGrid-DistShift1-v0"  # its layout is fixed
    env = gymnasium.make(f"asyncrl:asyncrl/{name}", render_mode="rgb_array")
    reference = gymnasium.make(f"minigrid:{name}", render_mode="rgb_array", agent_pov=True)
    for each_env in env, reference:
        each_env.reset(seed=0)
        each_env.step(2)
    np.testing.assert_array_equal(env.render(), reference.render())


def test_vector_env_renders_rgb_frame_per_env(env_id):
    envs = gymnasium.make_vec(env_id, 2, render_mode="rgb_array")
    envs.reset(seed=0)
    frames = np.stack(envs.render())
    assert (len(frames), frames.shape[3], frames.dtype) == (2, 3, np.uint8) and frames.std() > 0


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_continues_independently(env_id, clone, is_vector):
    env = gymnasium.make_vec(env_id, 2) if is_vector else gymnasium.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(30)]
    env.step(actions[0])
    env_copy = clone(env)
    expected = [*map(env.step, actions), env.reset()]
    assert data_equivalence([*map(env_copy.step, actions), env_copy.reset()], expected, exact=True)


@pytest.mark.parametrize(
    ("env_id", "keyword", "value"),
    [
        *((MAZE, "level", value) for value in (["goal_locations_small"], {}, 3, None)),
        *((MINIGRID, "max_steps", value) for value in ("ten", [5], 2.5, True, 0, 10**30)),
        (MINIGRID, "task", ["MiniGrid-MemoryS7-v0"]),
    ],
)
def test_keyword_of_wrong_type_is_named(env_id, keyword, value):
    with pytest.raises(OptionError, match=keyword):
        gymnasium.make(env_id, **{keyword: value})
