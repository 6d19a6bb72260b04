"""Validates, merges, reads and writes option values, using the annotations in `config`."""

import tomllib
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
import tomli_w
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from asyncrl.config import POSITIVE, BuiltInModules, Config, Options, Range, Trait
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.utils.imports import is_import_path
from asyncrl.utils.option_hints import get_option_hint

_TYPES = get_type_hints(Config)

# Larger values would take minutes or gigabytes before the run could be checked against the memory.
MAX_VALUES = {
    "envs": 2**20, "rollout": 2**17, "minibatch": 2**24, "rotation": 2**10, "epochs": 2**12,
    "hidden": 2**16, "core_size": 2**14, "atoms": 2**12,
    "replay_size": 10**9, "replay_ratio": 2**16, "n_step": 2**12,
    "simulations": 2**14, "unroll": 2**10,
    "policies": 2**10, "self_play": 2**10,
    "workers": 2**10, "learners": 2**10, "reanalysis_workers": 2**10, "ring": 2**10,
    "eval_episodes": 10**6, "seed": 2**63 - 1,
}  # fmt: skip
_MAX_HIDDEN_LAYERS = 64


def validate_options(options: Options) -> Options:
    """Return the options converted to `Config`'s types, or raise `OptionError` naming one."""
    result = {}
    for name, value in options.items():
        validate_option_name(name)
        result[name] = _coerce_type(name, _to_builtin_type(name, value))
        valid_range = _find_metadata(name, Range) or POSITIVE
        for number in result[name] if isinstance(result[name], tuple) else [result[name]]:
            if type(number) in (int, float) and not valid_range.contains(number):
                raise OptionError(f"{name} must be {valid_range.description}, not {number}")
            if name in MAX_VALUES and number is not None:
                validate_limit(name, number, MAX_VALUES[name])
    if result.get("hidden") == ():
        raise OptionError("hidden needs at least one width")
    validate_limit("the length of hidden", len(result.get("hidden", ())), _MAX_HIDDEN_LAYERS)
    return result


def validate_option_name(name: str) -> None:
    if name in _TYPES:
        return
    if name == "trust_code":
        raise OptionError("trust_code cannot be set in a file; pass --trust-code")
    if hint := get_option_hint(name):
        raise OptionError(f"unknown option {name!r}; {hint}")
    raise make_unknown_name_error("option", name, _TYPES)


def validate_limit(name: str, value: float, limit: int) -> None:
    if value > limit:
        raise OptionError(f"{name} is {value:,}, and the limit is {limit:,}")


def merge_options(base: Options, overrides: Options) -> Options:
    """Return `base` updated with `overrides`. `env_kwargs` are merged key by key."""
    merged = base | overrides
    if "env_kwargs" in base and "env_kwargs" in overrides:
        merged["env_kwargs"] = base["env_kwargs"] | overrides["env_kwargs"]
    return merged


def read_options(path: str | Path) -> Options:
    """Read and validate the TOML file at `path`."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        return validate_options({key.replace("-", "_"): value for key, value in table.items()})
    except (OSError, ValueError) as error:
        raise OptionError(f"{path}: {error}") from None


def format_toml(config: Config) -> str:
    return tomli_w.dumps({k: v for k, v in asdict(config).items() if v is not None})


def convert_to_toml_types(value: Any) -> Any:
    """Return `value` as TOML would store it: with lists for tuples, and with sorted keys."""
    if isinstance(value, dict):
        return {key: convert_to_toml_types(value[key]) for key in sorted(value, key=str)}
    return list(map(convert_to_toml_types, value)) if isinstance(value, list | tuple) else value


def is_equal_in_toml(first: Any, second: Any) -> bool:
    first, second = convert_to_toml_types(first), convert_to_toml_types(second)
    return first == second or repr(first) == repr(second)  # NaN differs from itself


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def get_option_names(*groups: type) -> list[str]:
    """Return the names of the options in `groups`, including inherited ones."""
    return list(dict.fromkeys(option.name for group in groups for option in fields(group)))


def get_options_with_trait(trait: Trait) -> list[str]:
    return [name for name, metadata in _get_metadata().items() if trait in metadata]


@cache
def _get_metadata() -> dict[str, tuple]:
    hints = get_type_hints(Config, include_extras=True)
    return {name: getattr(hint, "__metadata__", ()) for name, hint in hints.items()}


def _find_metadata[Item](name: str, cls: type[Item]) -> Item | None:
    return next((item for item in _get_metadata()[name] if isinstance(item, cls)), None)


def _to_builtin_type(name: str, value: Any) -> Any:
    """Convert `value` to the types that config.toml and checkpoints can store."""
    is_env_argument = "env_kwargs" in name
    advice = "; bind it with functools.partial(make_env, ...)" if is_env_argument else ""
    if hasattr(value, "tolist"):  # from NumPy or torch
        if is_env_argument and not isinstance(value, np.generic):  # a list has other operators
            raise OptionError(f"{name} is an array, which config.toml cannot store{advice}")
        value = value.tolist()
    if isinstance(value, Path):
        return str(value)
    if type(value) in (list, tuple):
        return type(value)(_to_builtin_type(f"an item of {name}", item) for item in value)
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _to_builtin_type(f"{name}.{key}", item) for key, item in value.items()}
    if type(value) in (bool, int, float, str) or (value is None and name in _TYPES):
        return value
    raise OptionError(f"{name} is {value!r}, which config.toml cannot store{advice}")


def _coerce_type(name: str, value: Any) -> Any:
    expected = _TYPES[name]
    if isinstance(value, list):
        value = tuple(value)
    elif isinstance(value, float) and value.is_integer() and expected in (int, int | None):
        value = int(value)  # such as 1e6 steps
    choices = [choice for choice in get_args(expected) if isinstance(choice, str)]
    if (built_in := _find_metadata(name, BuiltInModules)) and not is_import_path(str(value)):
        choices = [*built_in.names, "module:Class"]
    if choices and value not in choices:
        raise make_unknown_name_error(name, str(value), choices)
    try:
        check_type(value, expected, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
        if isinstance(value, bool) and expected is not bool:
            raise TypeCheckError("bool")
    except TypeCheckError:
        type_name = expected.__name__ if type(expected) is type else expected
        raise OptionError(f"{name} must be {type_name}, not {value!r}") from None
    return value
