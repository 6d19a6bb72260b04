"""The emulator's backends for the trainer. Numba is imported only when envs are created."""

from dataclasses import replace
from functools import partial
from typing import Any

from asyncrl.envs.atari.settings import VECTOR_ENV_KEYWORDS, Settings, parse_settings
from asyncrl.errors import OptionError
from asyncrl.protocols import EnvFactory, VecEnv


def get_emulator_backends(ale_settings: dict[str, Any]) -> dict[str, EnvFactory] | str:
    """Return the `cuda` and `native` equivalents of `AleVecEnv(**ale_settings)`.

    If the emulator does not support `ale_settings`, return the reason instead.
    """
    try:
        settings = _parse_ale_settings(ale_settings)
    except OptionError as error:
        return str(error)
    return {
        "cuda": partial(create_envs, replace(settings, cached_resets=True), "cuda"),
        "native": partial(create_envs, settings, "cpu"),
    }


def create_envs(settings: Settings, device: str, env_count: int) -> VecEnv:
    from asyncrl.envs.atari.simulator import make_simulator
    from asyncrl.envs.kernels.factory import create_kernel_env

    return create_kernel_env(make_simulator(settings), env_count, device)


def make_emulator(ale_settings: dict[str, Any]) -> Any:
    """Return the native backend's `Simulator`, which has the same sizes as the CUDA backend's."""
    from asyncrl.envs.atari.simulator import make_simulator

    return make_simulator(_parse_ale_settings(ale_settings))


def find_cuda_mismatch(ale_settings: dict[str, Any]) -> str | None:
    """Run the CUDA backend's simulator on both devices, and describe any difference."""
    from asyncrl.envs.atari.simulator import make_simulator
    from asyncrl.envs.kernels.verification import MAX_EPISODE_STEPS, find_mismatch

    settings = _parse_ale_settings(ale_settings)
    frame_limit = min(settings.max_num_frames_per_episode, MAX_EPISODE_STEPS * settings.frameskip)
    settings = replace(settings, cached_resets=True, max_num_frames_per_episode=frame_limit)
    return find_mismatch(make_simulator(settings))


def _parse_ale_settings(ale_settings: dict[str, Any]) -> Settings:
    for key in sorted(ale_settings.keys() & {"mode", "difficulty"}):
        raise OptionError(f"the emulator does not support {key}={ale_settings[key]!r}")
    if isinstance(ale_settings.get("frameskip"), tuple):
        raise OptionError("the emulator does not support a random frameskip")
    valid_keys = [*VECTOR_ENV_KEYWORDS, "life_loss", "life_fire_steps"]
    return parse_settings({"life_loss": True} | ale_settings, valid_keys, channels_last=True)
