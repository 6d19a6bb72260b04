"""Resolves an Atari id to its spec and the backends that can run it."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec as GymnasiumSpec

from asyncrl.envs.adapters.ale_env import AleVecEnv
from asyncrl.envs.adapters.envpool_env import create_atari_pool
from asyncrl.envs.atari.backends import find_cuda_mismatch, get_emulator_backends, make_emulator
from asyncrl.envs.atari.protocol import bind_original_env, resolve_ale_settings
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.protocols import EnvFactory


def resolve_atari_env(gym_spec: GymnasiumSpec, kwargs: dict[str, Any]) -> ResolvedEnv | None:
    """Return None if the env is not a stack of screens, so that it needs no special backend."""
    if (settings := resolve_ale_settings(gym_spec, kwargs)) is None:
        return None

    with closing(AleVecEnv(1, **settings)) as envs:
        spec = envs.spec
    backends: dict[str, EnvFactory] = {
        "gymnasium": partial(AleVecEnv, **settings),
        "envpool": partial(create_atari_pool, spec, settings),
    }
    env = ResolvedEnv(spec, backends, bind_original_env(gym_spec, kwargs))
    if isinstance(emulator_backends := get_emulator_backends(settings), str):
        return replace(env, native_unsupported_reason=emulator_backends)
    # Which emulator is faster depends on the machine, so only a timing selects cuda.
    return replace(
        env,
        backends={"native": emulator_backends["native"]} | emulator_backends | backends,
        make_simulator=partial(make_emulator, settings),
        find_cuda_mismatch=partial(find_cuda_mismatch, settings),
    )
