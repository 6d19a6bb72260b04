"""The Python API of `asyncrl plot`: one figure, with a panel per env and a curve per experiment."""

import logging
import os
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # pyplot would select a backend for the caller
from matplotlib.legend import Legend
from PIL import Image

from asyncrl.artifacts.curves import CHART_STYLE, Curve, aggregate_runs, draw_curves
from asyncrl.artifacts.metrics_file import is_finite_number, read_metric_points, read_records
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.results.experiments import find_runs, group_runs
from asyncrl.utils.files import atomic_write, validate_output_path
from asyncrl.utils.text import format_value

type Panel = dict[str, Curve]
"""Curves by label."""

_LEGEND_TITLE = "mean and range of the runs; where dotted,\nsome have ended or not yet logged"
_PNG_METADATA = {"Software": "asyncrl plot"}
_LABEL_COLUMNS, _TITLE_COLUMNS = 46, 70
_INCHES_PER_LABEL_LINE = 0.21

log = logging.getLogger("asyncrl")


def plot(
    run_directories: str | Path | Iterable[str | Path],
    out: str | Path,
    x: str = "seconds",
    y: str = "return_mean",
) -> Figure:
    """Plot learning curves to a file, and return the figure.

    Args:
        run_directories: Run directories, or directories to search for runs.
        out: The .png, .svg or .pdf file to write.
        x: `seconds` or `steps`.
        y: Any numeric metric in metrics.jsonl.
    """
    if x not in ("seconds", "steps"):
        raise make_unknown_name_error("x axis", x, ["seconds", "steps"])
    out = validate_output_path(out, (".png", ".svg", ".pdf"))
    directories = [run_directories] if isinstance(run_directories, str | Path) else run_directories
    panels = _read_panels(find_runs(directories), x, y)
    heights = [_compute_height_inches(panel) for panel in panels.values()]
    with rc_context(CHART_STYLE), atomic_write(out) as temporary_path:
        figure, legends = Figure(figsize=(8, sum(heights)), layout="constrained"), []
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (env_name, panel) in zip(grid.flat, panels.items(), strict=True):
            legends.append(_add_legend(axes, panel, draw_curves(axes, list(panel.values()), x)))
            axes.set_title(textwrap.fill(format_value(env_name), _TITLE_COLUMNS), loc="left")
            axes.set_ylabel(format_value(y))
        metadata = _PNG_METADATA if out.suffix.lower() == ".png" else None
        figure.savefig(
            temporary_path, dpi=130, bbox_inches="tight", bbox_extra_artists=legends,
            metadata=metadata,
        )  # fmt: skip
    return figure


def validate_default_output(path: str) -> None:
    """Raise `OptionError` if `path` exists, unless it is a PNG file that `plot` wrote."""
    with suppress(OSError), Image.open(path) as image:
        if _PNG_METADATA.items() <= image.info.items():
            return
    if os.path.lexists(path):
        raise OptionError(f"{path} is not from asyncrl plot; to replace it, pass --out {path}")


def _read_panels(runs: list[Path], x: str, y: str) -> dict[str, Panel]:
    """Return the panels by env name."""
    run_points = {run: points for run in runs if (points := read_metric_points(run, x, y))}
    if not run_points:
        records = read_records(runs[0])
        if not records or any(y in record and record[y] is None for record in records):
            raise OptionError(f"nothing to plot: no run has logged a value of {y} yet")
        metrics = {name for record in records for name in record if is_finite_number(record[name])}
        raise make_unknown_name_error("metric", y, metrics)
    for run in runs:
        if run not in run_points:
            log.warning("%s is skipped: it has logged no %s", run, y)
    panels: dict[str, Panel] = {}
    for experiment in sorted(group_runs(run_points), key=lambda e: _get_natural_sort_key(e.label)):
        curve = aggregate_runs([run_points[run] for run in experiment.run_directories])
        label = experiment.label + (f" ({curve.run_count} runs)" if curve.run_count > 1 else "")
        panels.setdefault(experiment.env, {})[label] = curve
    return dict(sorted(panels.items()))


def _get_natural_sort_key(label: str) -> list[Any]:
    """Return a key that compares the numbers in `label` by value."""
    tokens = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", label)
    return [float(token) if index % 2 else token for index, token in enumerate(tokens)]


def _compute_height_inches(panel: Panel) -> float:
    line_count = sum(len(textwrap.wrap(label, _LABEL_COLUMNS)) for label in panel)
    return max(4.2, 1.4 + _INCHES_PER_LABEL_LINE * line_count)


def _add_legend(axes: Axes, panel: Panel, handles: list[Any]) -> Legend:
    title = _LEGEND_TITLE if any(curve.run_count > 1 for curve in panel.values()) else None
    legend = axes.legend(
        handles, ["-"] * len(panel), title=title, title_fontsize=8, fontsize=9, frameon=False,
        alignment="left", loc="upper left", bbox_to_anchor=(1.01, 1),
    )  # fmt: skip
    legend.set_in_layout(False)  # it widens the image instead of shrinking the axes
    for text, label in zip(legend.get_texts(), panel, strict=True):
        text.set_text(textwrap.fill(label, _LABEL_COLUMNS))  # `legend` may omit a `_label`
    return legend
