"""Parses a sweep's TOML file. It imports no torch, so that an invalid file is rejected quickly."""

import math
import tomllib
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.config import Options
from asyncrl.errors import OptionError
from asyncrl.options import validate_options
from asyncrl.results.experiments import flatten_options
from asyncrl.utils.text import format_value

CASE_AXIS = "case"
MAX_RUN_COUNT = 10_000


class SweepFile(NamedTuple):
    base_options: Options
    axes: dict[str, list[Any]]  # if there are cases, the last axis is `CASE_AXIS`, of their names
    cases: dict[str, Options]
    slurm_settings: dict[str, Any]


def read_sweep_file(path: Path) -> SweepFile:
    try:
        table = _normalize_keys(tomllib.loads(path.read_text("utf-8-sig")))
        axes, slurm_settings = _parse_axes(_pop_table(table, "grid")), _pop_table(table, "slurm")
        cases = _parse_cases(_pop_table(table, "cases"), axes)
        if any("run_dir" in names for names in (table, axes, *cases.values())):
            raise OptionError("run_dir cannot be set; use --out for the sweep directory")
        base_options = validate_options(table)
        if cases:
            axes[CASE_AXIS] = list(cases)
        if not axes:
            raise OptionError("needs [cases], or a [grid] table of lists such as seed = [0, 1, 2]")
        validate_run_count(axes.values())
        for name, values in axes.items():
            if len(set(map(format_value, values))) < len(values):
                raise OptionError(f"in [grid], {name} has a duplicate value")
        return SweepFile(base_options, axes, cases, slurm_settings)
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise OptionError(f"{path}: {error}") from None


def validate_run_count(axes: Iterable[Sized]) -> None:
    if (run_count := math.prod(map(len, axes))) > MAX_RUN_COUNT:
        raise OptionError(f"the sweep has {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}")


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _pop_table(parent: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := parent.pop(name, {}), dict):
        raise OptionError(f"{name} must be a table")
    return table


def _parse_axes(grid: dict[str, Any]) -> dict[str, list[Any]]:
    grid = _normalize_keys(grid)
    axes = flatten_options(grid | {"env_kwargs": _pop_table(grid, "env_kwargs")})
    if CASE_AXIS in axes:
        raise OptionError(f"in [grid], {CASE_AXIS} is not an option; use [cases.NAME] tables")
    for name, values in axes.items():
        if not isinstance(values, list) or not values:
            raise OptionError(f"in [grid], {name} must be a non-empty list of values")
    return axes


def _parse_cases(tables: dict[str, Any], axes: dict[str, list[Any]]) -> dict[str, Options]:
    cases = {}
    for name in list(tables):
        cases[name] = validate_options(_normalize_keys(_pop_table(tables, name)))
        if conflict := min(flatten_options(cases[name]).keys() & axes, default=None):
            raise OptionError(f"{conflict} is set in both [grid] and [cases.{format_value(name)}]")
    return cases
