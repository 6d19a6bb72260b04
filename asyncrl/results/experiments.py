"""Finds run directories, and groups the runs that differ only in bookkeeping options."""

import json
import os
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from asyncrl.artifacts.metrics_file import METRICS_FILE
from asyncrl.config import BOOKKEEPING, Config, Options
from asyncrl.errors import OptionError, RunError
from asyncrl.options import get_options_with_trait
from asyncrl.utils.masking import SecretMasker, mask_distinct_values
from asyncrl.utils.text import format_value

ENV_KWARGS_PREFIX = "env_kwargs."


class Experiment(NamedTuple):
    env: str
    label: str  # the options that distinguish it from the other experiments on `env`
    run_directories: list[Path]


def find_runs(directories: Iterable[str | Path]) -> list[Path]:
    """Search `directories` recursively, and return each run directory once."""
    runs: dict[Path, Path] = {}
    for directory in (Path(name).expanduser() for name in directories):
        if not directory.is_dir():
            raise OptionError(f"{directory} is not a directory")
        if not (found := {run.resolve(): run for run in _iterate_runs(directory)}):
            raise OptionError(f"{directory} contains no run with metrics")
        runs |= found
    return list(runs.values())


def group_runs(run_directories: Iterable[Path]) -> Iterator[Experiment]:
    groups: dict[str, tuple[Options, list[Path]]] = {}
    for run in run_directories:
        options = _read_experiment_options(run)
        groups.setdefault(format_value(sorted(options.items())), (options, []))[1].append(run)
    masker = SecretMasker(*(options for options, _ in groups.values()))
    for env in dict.fromkeys(str(options["env"]) for options, _ in groups.values()):
        peers = [group for group in groups.values() if str(group[0]["env"]) == env]
        labels = _format_labels([options for options, _ in peers], masker)
        for label, (_, runs) in zip(labels, peers, strict=True):
            yield Experiment(masker.mask_text(env), label, runs)


def flatten_options(options: Options) -> Options:
    """Replace `env_kwargs` with one option per key, such as `env_kwargs.level`."""
    kwargs = {ENV_KWARGS_PREFIX + k: v for k, v in options.get("env_kwargs", {}).items()}
    return {name: value for name, value in options.items() if name != "env_kwargs"} | kwargs


def _format_labels(experiments: list[Options], masker: SecretMasker) -> Iterator[str]:
    """Yield each experiment's values of the options that differ among `experiments`."""
    columns = {}
    for name in dict.fromkeys(name for options in experiments for name in options):
        values = [options.get(name) for options in experiments]
        if any(value != values[0] for value in values):
            columns[name] = mask_distinct_values(name, values, masker)
    for index, options in enumerate(experiments):
        items = [
            f"{name}={format_value(labels[index]) if name in options else 'unset'}"
            for name, labels in columns.items()
        ]
        yield format_value(", ".join(items) or options["algo"])


def _iterate_runs(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories.sort()
        if METRICS_FILE in file_names and "config.toml" in file_names:
            subdirectories.clear()
            yield Path(parent)


def _read_experiment_options(run_directory: Path) -> Options:
    """Return the options that affect the curve. They are not validated, to allow other versions."""
    path = run_directory / "config.toml"
    defaults = json.loads(json.dumps(asdict(Config())))  # converts tuples to lists, as in TOML
    try:
        options = flatten_options(defaults | tomllib.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError, AttributeError) as error:
        raise RunError(f"{path} is corrupt: {error}") from None
    ignored_names = get_options_with_trait(BOOKKEEPING)
    schedule = {"steps": options["steps"]} if options["lr_schedule"] == "linear" else {}
    return schedule | {name: value for name, value in options.items() if name not in ignored_names}
