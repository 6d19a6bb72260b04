"""Combines an Atari id's settings and the user's keywords into the settings of training."""

from dataclasses import replace
from functools import partial
from inspect import signature
from math import ceil
from typing import Any

import gymnasium
from ale_py import ALEInterface, AtariEnv, LoggerMode, roms
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec

from asyncrl.errors import OptionError, make_unknown_name_error

_STANDARD_FRAMESKIP = 4
_FIRE_FRAMES = 8  # sticky actions drop a shorter press often enough to stall games
_UNLIMITED_FRAMES = 10**9  # ALE adds the no-ops to the limit, in 32 bits
_ENV_DEFAULTS = {name: value.default for name, value in signature(AtariEnv).parameters.items()}
_ENV_KEYS = *_ENV_DEFAULTS, "max_episode_steps"  # keywords of `gymnasium.make`
_BASE_KEYS = "game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"
_PREPROCESSING_KEYS = (
    "img_height", "img_width", "stack_num", "maxpool", "noop_max", "use_fire_reset", "life_loss",
)  # fmt: skip
_VALID_KEYS = *_ENV_KEYS, *_PREPROCESSING_KEYS, "fire_each_life", "protocol_version"
_BOOLEAN_KEYS = (
    "full_action_space", "continuous", "sound_obs", "maxpool", "use_fire_reset", "life_loss",
    "fire_each_life",
)  # fmt: skip
_MINIMUM_INTEGERS = {
    "img_height": 1, "img_width": 1, "stack_num": 1, "noop_max": 0, "max_episode_steps": 1,
    "max_num_frames_per_episode": 1,
}  # fmt: skip


def bind_original_env(gym_spec: GymnasiumSpec, kwargs: dict[str, Any]) -> partial:
    """Return a `gymnasium.make` call for the env that training preprocesses."""
    if _is_protocol_1(kwargs):
        id_kwargs = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
        id_kwargs |= {key: gym_spec.kwargs[key] for key in _BASE_KEYS if key in gym_spec.kwargs}
        id_kwargs["frameskip"] = 1 if skips_no_frames(gym_spec.id, {}) else _STANDARD_FRAMESKIP
        gym_spec = replace(
            gym_spec, kwargs=id_kwargs, max_episode_steps=None, additional_wrappers=()
        )
    env_kwargs = {key: value for key, value in kwargs.items() if key in _ENV_KEYS}
    if isinstance(env_kwargs.get("frameskip"), list):  # TOML has no tuples
        env_kwargs["frameskip"] = tuple(env_kwargs["frameskip"])
    return partial(gymnasium.make, gym_spec, **env_kwargs)


def skips_no_frames(env_id: str, kwargs: dict[str, Any]) -> bool:
    """Return whether the env steps single frames, and leaves the skipping to the preprocessing."""
    return "NoFrameskip" in env_id and "frameskip" not in kwargs


def resolve_ale_settings(gym_spec: GymnasiumSpec, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the keywords of `AleVecEnv`, or None if the env is not a game with plain screens."""
    make_env = bind_original_env(gym_spec, kwargs)
    (gym_spec,) = make_env.args
    env = _ENV_DEFAULTS | {"max_episode_steps": gym_spec.max_episode_steps}
    env |= gym_spec.kwargs | make_env.keywords
    for key in (kwargs.keys() - _VALID_KEYS) | (env.keys() - _ENV_KEYS):
        raise make_unknown_name_error("Atari keyword", key, _VALID_KEYS)
    _validate_keywords(kwargs | env)
    has_fire = "FIRE" in _probe_game(env)
    is_screen = env["obs_type"] != "ram" and not env["sound_obs"]
    if gym_spec.additional_wrappers or env["continuous"] or not is_screen:
        return None

    settings = {key: env[key] for key in (*_BASE_KEYS, "frameskip")}
    settings |= {key: env[key] for key in ("mode", "difficulty") if env[key] is not None}
    settings |= {key: kwargs[key] for key in _PREPROCESSING_KEYS if key in kwargs}
    frame_limit = min(env["max_num_frames_per_episode"] or _UNLIMITED_FRAMES, _UNLIMITED_FRAMES)
    if step_limit := env["max_episode_steps"]:
        if isinstance(env["frameskip"], tuple):
            settings["max_episode_steps"] = step_limit
        else:
            frame_limit = min(frame_limit, step_limit * env["frameskip"])
    settings["max_num_frames_per_episode"] = frame_limit
    if skips_no_frames(gym_spec.id, kwargs) and env["frameskip"] == 1:
        settings["frameskip"] = _STANDARD_FRAMESKIP
    use_fire_reset = kwargs.get("use_fire_reset", True)
    fire_each_life = kwargs.get("fire_each_life", use_fire_reset and not _is_protocol_1(kwargs))
    frameskip = settings["frameskip"]
    fire_steps = ceil(_FIRE_FRAMES / (frameskip if isinstance(frameskip, int) else frameskip[0]))
    return settings | {
        "use_fire_reset": use_fire_reset and has_fire,
        "life_fire_steps": fire_steps if fire_each_life and has_fire else 0,
    }


def _is_protocol_1(kwargs: dict[str, Any]) -> bool:
    if (version := kwargs.get("protocol_version", 2)) not in (1, 2):
        raise OptionError(f"protocol_version must be 1 or 2, not {version!r}")
    return version == 1


def _validate_keywords(values: dict[str, Any]) -> None:
    """Raise `OptionError` for a value that ale-py would ignore, crash on, or report unclearly."""
    game, frameskip = values["game"], values["frameskip"]
    if game not in roms.get_all_rom_ids():
        raise make_unknown_name_error("Atari game", str(game), roms.get_all_rom_ids())
    if values["obs_type"] not in (obs_types := ("rgb", "grayscale", "ram")):
        raise make_unknown_name_error("obs_type", str(values["obs_type"]), obs_types)
    for key, minimum in _MINIMUM_INTEGERS.items():
        value = values.get(key)
        if value is not None and not (isinstance(value, int) and value >= minimum):
            raise OptionError(f"{key} must be an integer of at least {minimum}, not {value!r}")
    for key in _BOOLEAN_KEYS:
        if values.get(key, True) not in (True, False):
            raise OptionError(f"{key} must be true or false, not {values[key]!r}")
    probability = values["repeat_action_probability"]
    if not (isinstance(probability, int | float) and 0 <= probability <= 1):
        raise OptionError(f"repeat_action_probability must be from 0 to 1, not {probability!r}")
    match frameskip:
        case int() if frameskip > 0:
            pass
        case tuple((int(low), int(high))) if 0 < low < high:
            pass
        case _:
            raise OptionError(f"frameskip must be positive, or [low, high), not {frameskip!r}")


def _probe_game(values: dict[str, Any]) -> list[str]:
    """Load the ROM to validate `mode` and `difficulty`, and return the names of its actions."""
    ALEInterface.setLoggerMode(LoggerMode.Error)  # silences the banner
    env = AtariEnv(game := values["game"], full_action_space=values["full_action_space"])
    modes, difficulties = env.ale.getAvailableModes(), env.ale.getAvailableDifficulties()
    for key, choices in {"mode": modes, "difficulty": difficulties}.items():
        if (value := values[key]) is not None and not (isinstance(value, int) and value in choices):
            raise OptionError(f"{key} of {game} must be one of {choices}, not {value!r}")
    return env.get_action_meanings()
