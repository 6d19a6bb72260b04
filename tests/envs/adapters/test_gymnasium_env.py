"""Single Gymnasium envs, and the other backends that can replace them."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from toy_envs import CounterEnv

from asyncrl.errors import RunError
from asyncrl.spec import TRUNCATED

requires_envpool = pytest.mark.skipif(not find_spec("envpool"), reason="needs the envpool extra")


def test_step_keeps_final_observation_if_env_reuses_its_array(start_envs):
    envs, arrays = start_envs(partial(CounterEnv, 7))
    for _ in range(7):
        envs.step(arrays, arrays)
    assert arrays["done_flags"].tolist() == [TRUNCATED] * 2
    assert (arrays["final_obs"].tolist(), arrays["obs"].tolist()) == ([[7]] * 2, [[0]] * 2)


@pytest.mark.parametrize(
    "backend", ["gymnasium", "native", pytest.param("envpool", marks=requires_envpool)]
)
def test_minigrid_autoresets_in_same_step(start_envs, backend):
    envs, arrays = start_envs("MiniGrid-Empty-5x5-v0", backend, max_steps=3)
    images = []
    for _ in range(6):  # action 0 turns left, and each direction has a different image
        images.append(arrays["obs.image"].tobytes())
        envs.step(arrays, arrays)
    assert [images.index(image) for image in images] == [0, 1, 2, 0, 1, 2]
    assert arrays["final_obs.image"].any()
    assert arrays["final_obs.image"].tobytes() not in images


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan reward", "reward is NaN or infinite"),
        ("infinite observation", "obs is NaN or infinite"),
        ("wrong shape", r"obs has shape \(2,\), not \(1,\)"),
    ],
)
def test_invalid_value_error_names_env_step_and_field(start_envs, fault, message):
    envs, arrays = start_envs("toy_envs:FaultInjectionEnv", fault=fault)
    for _ in range(4):
        envs.step(arrays, arrays)
    with pytest.raises(RunError, match=f"env toy_envs:FaultInjectionEnv, step 5: {message}"):
        envs.step(arrays, arrays)


def test_step_rejects_mask_missing_at_reset(start_envs):
    class StepOnlyMaskEnv(CounterEnv):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(3)}

    envs, arrays = start_envs(StepOnlyMaskEnv, env_count=1)
    with pytest.raises(RunError, match="not after reset"):
        envs.step(arrays, arrays)
