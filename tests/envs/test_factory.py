"""Resolution of env names and callables, and the registration of the built-in envs."""

from functools import partial

import gymnasium
import pytest
from gymnasium.spaces import Discrete
from toy_envs import CounterEnv, FaultInjectionEnv, NoiseEnv

from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "did you mean 'CartPole-v1'"),
        ("dmlab-like", {}, "did you mean 'dmlab_like'"),
        ("no_such_module:make", {}, "'no_such_module', which cannot be found"),
        ("toy_envs:Countr", {}, "did you mean 'toy_envs:CounterEnv'"),
        ("dmlab_like", {"level": "obstructed_goals_smal"}, "did you mean 'obstructed_goals_small'"),
        ("dmlab_like", {"levle": "x"}, "levle"),
        ("MiniGrid-Empty-5x5-v0", {"max_steps": "x"}, "max_steps"),
        ("CartPole-v1", {"gravty": 1}, "gravty"),
        ("ALE/Pong-v5", {"noopmax": 1}, "did you mean 'noop_max'"),
        (FaultInjectionEnv, {}, "fault"),
        (lambda instance=CounterEnv(): instance, {}, "the same env each time"),  # noqa: B008
        (
            partial(NoiseEnv, actions=Discrete(3), masked="info"),
            {},
            "4 entries, and the actions have 3",
        ),
        (dict, {}, "expected a Gymnasium or PettingZoo env, got dict"),
    ],
)
def test_resolve_env_rejects_invalid_env(env, kwargs, message):
    with pytest.raises(OptionError, match=message):
        resolve_env(env, kwargs)


def test_builtin_envs_are_registered_with_gymnasium():
    assert gymnasium.make("asyncrl:asyncrl/dmlab_like").reset(seed=0)[0].shape == (72, 96, 3)
    envs = gymnasium.make_vec("asyncrl:asyncrl/MiniGrid-MemoryS7-v0", num_envs=3)
    assert envs.reset(seed=0)[0]["image"].shape == (3, 7, 7, 3)
