"""EnvPool runs the same MDP as Gymnasium, or is refused before training."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward

from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.spec import ACTION_MASK, TRUNCATED

pytest.importorskip("envpool")


def test_blackjack_observation_is_split_into_the_leaves_of_its_tuple(start_envs):
    envs, arrays = start_envs("Blackjack-v1", "envpool", env_count=64)
    envs.step(arrays, arrays)  # sticking ends every episode
    assert arrays["done_flags"].all()
    assert 4 <= arrays["obs.0"].min() < arrays["obs.0"].max() <= 21
    assert (set(arrays["obs.1"].flat), set(arrays["obs.2"].flat)) == (set(range(1, 11)), {0, 1})


def test_taxi_mask_matches_its_state_across_resets(start_envs):
    envs, arrays = start_envs("Taxi-v4", "envpool", env_count=8, max_episode_steps=3)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for action in range(6):
        arrays["action"][:] = action
        envs.step(arrays, arrays)
        assert np.all(arrays["done_flags"] == (TRUNCATED if action % 3 == 2 else 0))
        expected = [taxi.action_mask(state) for state in arrays["obs"].flat]
        assert np.array_equal(arrays[ACTION_MASK], expected)


def test_keyword_of_both_implementations_reaches_the_pool(start_envs):
    envs, arrays = start_envs("CliffWalking-v1", "envpool", env_count=32, is_slippery=True)
    envs.step(arrays, arrays)
    assert len(set(arrays["obs"].flat)) > 1


@pytest.mark.slow
def test_atari_mode_and_difficulty_reach_the_pool(start_envs):
    kwargs = {"mode": 8, "difficulty": 1, "noop_max": 0, "env_count": 1}
    stacks = []
    for backend, variant in ("gymnasium", {}), ("envpool", {}), ("envpool", {"difficulty": 0}):
        envs, arrays = start_envs("BreakoutNoFrameskip-v4", backend, **kwargs | variant)
        for _ in range(4):
            envs.step(arrays, arrays)
        stacks.append(arrays["obs"][0, 75:].astype(int))  # the paddle, whose width differs
    assert np.abs(stacks[1] - stacks[0]).max() <= 1 < np.abs(stacks[2] - stacks[0]).max()


@pytest.mark.parametrize(
    ("env_id", "kwargs", "reason"),
    [
        ("Pendulum-v1", {"g": 3.0}, "g=3.0"),
        ("FrozenLake-v1", {"is_slippery": False}, "is_slippery=False"),
        ("FrozenLake-v1", {"map_name": "8x8"}, "map_name='8x8'"),
        ("MiniGrid-Empty-5x5-v0", {"size": 9}, "size=9"),
        ("Pong-v4", {}, "random frameskip"),
        ("ALE/Pong-v5", {"maxpool": False}, "maxpool=False"),
    ],
)
def test_unsupported_setting_is_refused_at_the_start(env_id, kwargs, reason):
    with pytest.raises(OptionError, match=f"{reason}; use --backend gymnasium"):
        resolve_env(env_id, kwargs).select_backend("envpool", False)


def test_redefined_id_keeps_its_time_limit_and_is_refused_with_wrappers(monkeypatch, start_envs):
    gym_spec = replace(gymnasium.spec("CartPole-v1"), max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, gym_spec.id, gym_spec)
    envs, arrays = start_envs(gym_spec.id, "envpool")
    envs.step(arrays, arrays)
    assert np.all(arrays["done_flags"] == TRUNCATED)
    gym_spec.additional_wrappers = (ClipReward.wrapper_spec(min_reward=0, max_reward=0.5),)
    with pytest.raises(OptionError, match="wrappers"):
        start_envs(gym_spec.id, "envpool")
