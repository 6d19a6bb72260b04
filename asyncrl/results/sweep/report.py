"""Reports a sweep's results as CSV files and as a table for the terminal."""

import csv
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from asyncrl.artifacts.metrics_file import is_finite_number, read_metric_points
from asyncrl.errors import OptionError
from asyncrl.results.sweep.trial import Trial
from asyncrl.utils.files import atomic_write, validate_output_path
from asyncrl.utils.text import format_value

_SUMMARY_COLUMNS = (
    "stopped_by", "return_mean", "steps", "seconds", "cpu_seconds", "gpu_seconds",
    "peak_memory_bytes", "energy_kwh",
)  # fmt: skip
_CURVE_COLUMNS = ("steps", "seconds", "return_mean")
_MAX_CURVE_POINTS = 60
_FORMULA_PREFIXES = tuple("=+-@")
_REPORT_FILES = ("results.csv", "curves.csv", "curves.png")


def validate_sweep_directory(directory: Path, trials: Sequence[Trial]) -> None:
    """Raise `OptionError` if `directory` is unwritable, or if a sweep would replace other files."""
    validate_output_path(directory / "results.csv", [".csv"])
    if any(directory.glob("logs/*=*.toml")):  # a sweep writes its trials' options first
        return
    for path in *(directory / name for name in _REPORT_FILES), *(t.log_file for t in trials):
        if os.path.lexists(path):
            raise OptionError(f"{path} is not from a sweep; choose another --out")


def write_results(path: Path, trials: Sequence[Trial], errors: Mapping[str, str]) -> None:
    """Write one CSV row per trial. `errors` has the failed trials' messages, by trial name."""
    names = [f"{n}_option" if n in _SUMMARY_COLUMNS else n for n in trials[0].swept_options]
    rows: list[list[Any]] = [["run", *names, "status", *_SUMMARY_COLUMNS, "error"]]
    for trial in trials:
        results, error = map(trial.read_summary().get, _SUMMARY_COLUMNS), errors.get(trial.name)
        status = "finished" if trial.is_finished else "failed" if error else "unfinished"
        rows.append([trial.name, *trial.swept_options.values(), status, *results, error])
    write_csv(path, rows)


def write_curves(path: Path, trials: Sequence[Trial]) -> None:
    """Write an even subsample of each trial's metrics records, including the last, as CSV."""
    rows: list[list[Any]] = [["run", *_CURVE_COLUMNS]]
    for trial in trials:
        curve = read_metric_points(trial.directory, *_CURVE_COLUMNS, max_count=_MAX_CURVE_POINTS)
        rows += [[trial.name, *point] for point in curve]
    write_csv(path, rows)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with atomic_write(path) as temp_path, temp_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)


def build_summary_table(trials: Sequence[Trial]) -> Table:
    """Tabulate each experiment's means over its finished seeds, in descending order of return."""
    names = [name for name in trials[0].swept_options if name != "seed"]
    groups: dict[tuple[str, ...], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[tuple(format_value(trial.swept_options[name]) for name in names)].append(trial)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in names:
        table.add_column(Text(format_value(name)), overflow="fold")
    for heading in ("finished", "return ± sd", "steps", "seconds"):
        table.add_column(heading, justify="right", overflow="fold")
    returns = {key: _read_final_values(group, "return_mean") for key, group in groups.items()}
    for key in sorted(groups, key=lambda key: -fmean(returns[key] or [-math.inf])):
        std_suffix = f" ± {stdev(returns[key]):,.3g}" if len(returns[key]) > 1 else ""
        cells = [
            f"{sum(trial.is_finished for trial in groups[key])} of {len(groups[key])}",
            _format_mean(returns[key], ",.5g") + std_suffix,
            _format_mean(_read_final_values(groups[key], "steps"), ",.0f"),
            _format_mean(_read_final_values(groups[key], "seconds"), ",.1f"),
        ]
        table.add_row(*map(Text, [*key, *cells]))
    return table


def _read_final_values(trials: Sequence[Trial], metric: str) -> list[Any]:
    values = (trial.read_summary().get(metric) for trial in trials if trial.is_finished)
    return list(filter(is_finite_number, values))


def _format_mean(values: Sequence[float], format_spec: str) -> str:
    return format(fmean(values), format_spec) if values else "-"


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if value is None or is_finite_number(value):
        return value
    text = format_value(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
