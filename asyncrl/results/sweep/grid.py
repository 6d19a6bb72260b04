"""Expands a sweep's TOML file into trials, and validates them."""

import re
import zlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from asyncrl.config import Options
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.multi_agent.teams import MultiAgentOptions
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError
from asyncrl.options import merge_options, validate_options
from asyncrl.results.experiments import ENV_KWARGS_PREFIX
from asyncrl.results.sweep.sweep_file import CASE_AXIS, SweepFile, read_sweep_file
from asyncrl.results.sweep.trial import Trial
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.utils.masking import SecretMasker, mask_distinct_values
from asyncrl.utils.text import format_value

_MAX_NAME_LENGTH = 120
_PUBLIC_SLURM_SETTINGS = ("job_name", "comment")  # other users of the cluster see them


def read_sweep(path: Path, sweep_directory: Path) -> tuple[list[Trial], dict[str, Any]]:
    """Return the trials that the file at `path` defines, and its [slurm] table.

    There is one trial per case and combination of grid values. The first axis varies slowest.
    """
    sweep = read_sweep_file(path)
    assignments = [{name: value} for name, values in sweep.axes.items() for value in values]
    masker = SecretMasker(sweep.base_options, *sweep.cases.values(), *assignments)
    masked_axes = [mask_distinct_values(name, axis, masker) for name, axis in sweep.axes.items()]
    trials = []
    for values, labels in zip(product(*sweep.axes.values()), product(*masked_axes), strict=True):
        try:
            options = _merge_swept_values(sweep, values)
        except OptionError as error:
            raise OptionError(f"{path}: {error}") from None
        swept = dict(zip(sweep.axes, labels, strict=True))
        trials.append(Trial(_format_trial_name(swept), swept, options, sweep_directory))
    public = {k: v for k, v in sweep.slurm_settings.items() if k in _PUBLIC_SLURM_SETTINGS}
    return trials, sweep.slurm_settings | masker.mask_value(public)


def validate_trials(trials: Sequence[Trial], core_count: int, is_remote: bool) -> None:
    """Raise the `OptionError` that `train` would, for the first invalid trial.

    Args:
        trials: The trials to validate.
        core_count: Cores available to each trial.
        is_remote: The trials run on other machines, so ignore which devices this one has.
    """
    resolved_envs: dict[str, ResolvedEnv] = {}
    for trial in trials:
        options = trial.options
        if is_remote:
            backend = "auto" if options.get("backend") == "cuda" else options.get("backend")
            options = options | {"device": "cpu", "precision": "fp32", "backend": backend}
        try:
            if not (env_name := options.get("env")):
                raise OptionError("env is not set")
            env = env_name, options.get("env_kwargs", {}), MultiAgentOptions.from_options(options)
            if repr(env) not in resolved_envs:
                resolved_envs[repr(env)] = resolve_env(*env)
            resolve_config(options, resolved_envs[repr(env)], core_count)
        except OptionError as error:
            message = SecretMasker(trial.options).mask_text(f"{trial.name}: {error}")
            raise OptionError(message) from None
        trial.validate_resume()


def _merge_swept_values(sweep: SweepFile, values: Sequence[Any]) -> Options:
    """Return the options of the trial that has one of `values` on each axis."""
    base_options = sweep.base_options
    overrides: Options = {}
    for name, value in zip(sweep.axes, values, strict=True):
        if name == CASE_AXIS:
            base_options = merge_options(base_options, sweep.cases[value])
        elif name.startswith(ENV_KWARGS_PREFIX):
            overrides.setdefault("env_kwargs", {})[name.removeprefix(ENV_KWARGS_PREFIX)] = value
        else:
            overrides[name] = value
    return merge_options(base_options, validate_options(overrides))


def _format_trial_name(swept_options: Options) -> str:
    """Return a directory name. If it is sanitized or shortened, a checksum keeps it unique."""
    items = sorted(swept_options.items(), key=lambda item: (item[0] == "seed", item[0]))
    name = ",".join(f"{k.removeprefix(ENV_KWARGS_PREFIX)}={format_value(v)}" for k, v in items)
    safe = re.sub(r"[^\w.,=+-]+", "-", name.replace(", ", "x"), flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe.rstrip('-')}~{zlib.crc32(repr(items).encode()):08x}"
