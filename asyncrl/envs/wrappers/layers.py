"""Inspects the layers of a single or vector env: its wrappers, and the env inside them."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


def is_vector_env(env: Any) -> bool:
    return hasattr(env, "single_observation_space") and hasattr(env, "num_envs")


def get_layers(env: Any) -> list[Any]:
    """Return `env` and each env that it wraps, outermost first."""
    layers: list[Any] = []
    while hasattr(env, "step") and all(env is not layer for layer in layers):
        layers.append(env)
        try:  # ignores a forwarding `__getattr__`; reading `__dict__` would slow the env's steps
            env = object.__getattribute__(env, "env")
        except AttributeError:
            break
    return layers


def get_layer_stacks(env: Any) -> list[list[Any]]:
    """Return the layers of `env`: for a `SyncVectorEnv`, once with those of each sub-env."""
    layers = get_layers(env)
    if layers and isinstance(layers[-1], SyncVectorEnv):
        return [layers + get_layers(sub_env) for sub_env in layers[-1].envs]
    return [layers]


def has_sub_env_attribute(env: Any, name: str) -> bool:
    """Return whether `env` is a vector of single envs that all have `name` in some layer."""
    is_vectorizer = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
    return is_vectorizer and all(env.call("has_wrapper_attr", name))
