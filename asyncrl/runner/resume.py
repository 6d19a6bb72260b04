"""Which of a saved run's options apply when it resumes, and what changes."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.config import BOOKKEEPING, FIXED, PER_SESSION, Config, Options
from asyncrl.envs.callables import EnvDescription
from asyncrl.errors import OptionError
from asyncrl.options import (
    format_flag,
    get_options_with_trait,
    is_equal_in_toml,
    merge_options,
    read_options,
)
from asyncrl.runner.stop_conditions import STOP_CONDITIONS, get_met_stop_conditions
from asyncrl.utils.masking import mask_secrets


def read_saved_options(config_file: Path, checkpoint: Checkpoint) -> Options:
    """Return the options in a run's `config_file`, and `checkpoint`'s for those that it lacks.

    TOML has no None, so removing a stop condition, a tracker or `ray` from the file unsets it.
    """
    previous = {k: v for k, v in asdict(checkpoint.config).items() if v is not None}
    if not config_file.exists():
        return previous
    unsettable_names = {"ray", *get_options_with_trait(BOOKKEEPING)}
    fallbacks = {
        name: value
        for name, value in previous.items()
        if name not in unsettable_names or getattr(Config, name) is not None
    }
    saved = merge_options(fallbacks, read_options(config_file))  # a migration may add env_kwargs
    # An unedited value is taken from the checkpoint, where a tuple has not become a list.
    unedited = {k: v for k, v in previous.items() if is_equal_in_toml(v, saved.get(k))}
    return saved | unedited


def merge_resume_options(saved: Options, user_options: Options, checkpoint: Checkpoint) -> Options:
    """Return the `saved` options, overridden by `user_options`."""
    previous, fixed_names = asdict(checkpoint.config), get_options_with_trait(FIXED)
    saved_options = {k: v for k, v in saved.items() if checkpoint.auto_resolved_options.get(k) != v}
    if any(user_options.get(name) is not None for name in STOP_CONDITIONS):
        # A new limit replaces those that the run has exhausted.
        returns = checkpoint.learner["recent_returns"]
        for name in get_met_stop_conditions(Config(**saved), checkpoint.steps, returns, math.inf):
            saved_options.pop(name, None)
    if "gamma" in user_options:
        saved_options.pop("adapt_gamma", None)  # setting gamma turns it off
    options = merge_options(saved_options, user_options)
    for name in fixed_names:
        value = options.get(name, previous[name])
        if name == "env_kwargs" and mask_secrets(value) == mask_secrets(previous[name]):
            continue  # a secret may be renewed
        is_unset = value in ("auto", None) and value == getattr(Config, name, "")
        if not is_unset and not is_equal_in_toml(value, previous[name]):
            old, new = _format_value(name, previous[name]), _format_value(name, value)
            raise _make_fixed_option_error(name, old, new)
        options[name] = previous[name]
    return options


def validate_env_description(description: EnvDescription, checkpoint: Checkpoint) -> None:
    """Raise `OptionError` if a callable of the same name as the run's creates another env."""
    for name, (new, is_fixed) in description.items():
        old, was_fixed = checkpoint.env_description.get(name, (new, False))
        if is_fixed and was_fixed and old != new:
            raise _make_fixed_option_error(name, old, new)


def describe_changes(old: Checkpoint, new: Checkpoint) -> list[str]:
    """Return one line for each option or part of the env that differs, with both values."""
    old_values, new_values = (
        {format_flag(name): _format_value(name, value) for name, value in vars(item.config).items()}
        | {name: text for name, (text, _) in item.env_description.items()}
        for item in (old, new)
    )
    return [
        f"Changed {name} from {old_values[name]} to {value}"
        for name, value in new_values.items()
        if value != old_values.get(name, value) and name != "--run-dir"
    ]


def get_auto_resolved_options(config: Config, user_options: Options) -> Options:
    """Return the options that were resolved for this training session only."""
    names = get_options_with_trait(PER_SESSION)
    return {
        name: getattr(config, name) for name in names if user_options.get(name) in ("auto", None)
    }


def get_adjustable_options(user_options: Options) -> set[str]:
    """Return the saved options that may be adjusted because the user changed the batch size."""
    is_resized = user_options.keys() & {"envs", "rollout"}
    return {"minibatch", "rotation"} - user_options.keys() if is_resized else set()


def _make_fixed_option_error(name: str, old: str, new: str) -> OptionError:
    return OptionError(
        f"this run has {name} {old} and cannot resume with {new}; "
        "restore that value, or choose another --run-dir"
    )


def _format_value(name: str, value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # 1000 and 1000.0 are the same value
        value = int(value)
    return "unset" if value is None else repr(mask_secrets({name: value})[name])
