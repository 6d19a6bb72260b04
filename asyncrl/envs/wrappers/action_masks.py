"""sb3-contrib's convention for action masks: an `action_masks()` method on any layer of an env."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncrl.envs.spaces import MASK_KEY
from asyncrl.envs.wrappers.layers import get_layers, has_sub_env_attribute, is_vector_env
from asyncrl.spec import EnvSpec

_METHOD_NAME = "action_masks"


def find_mask_method(env: Any) -> Callable[[], Any] | None:
    """Return a function for the current mask of a single env, or the masks of a vector env."""
    for layer in get_layers(env):
        if callable(method := getattr(layer, _METHOD_NAME, None)):
            return method
        if has_sub_env_attribute(layer, _METHOD_NAME):
            return partial(_stack_sub_env_masks, layer)
    return None


def add_mask_to_info(env: Any, spec: EnvSpec) -> Any:
    """Return `env`, with a `reset` and `step` that put its mask in `info` if `spec` needs that."""
    get_mask = find_mask_method(env) if spec.has_mask_method else None
    return _MaskInfoProxy(env, get_mask) if get_mask else env


class _MaskInfoProxy:
    """Not a Gymnasium wrapper, because `env` may be single or vector, and need not subclass one."""

    def __init__(self, env: Any, get_mask: Callable[[], Any]) -> None:
        self.env, self._get_mask = env, get_mask
        self._is_single = not is_vector_env(env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **kwargs: Any) -> tuple:
        observation, info = self.env.reset(**kwargs)
        return observation, info | {MASK_KEY: self._get_mask()}

    def step(self, action: Any) -> tuple:
        *outcome, info = self.env.step(action)
        if self._is_single and outcome[2]:  # the method may be undefined in a terminal state
            return *outcome, info
        return *outcome, info | {MASK_KEY: self._get_mask()}


def _stack_sub_env_masks(vector_env: Any) -> np.ndarray:
    return np.stack(vector_env.call(_METHOD_NAME))
