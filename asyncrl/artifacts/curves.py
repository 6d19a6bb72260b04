"""Aggregates runs' metrics into learning curves, and draws them with matplotlib.

Training imports this module, so matplotlib is imported only when a figure is drawn.
"""

import importlib
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncrl.artifacts.metrics_file import read_metric_points
from asyncrl.errors import RunError
from asyncrl.utils.files import atomic_write
from asyncrl.utils.text import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CHART_STYLE: Any = {
    "text.parse_math": False,  # names and labels are literal text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
_MAX_POINTS = 2000
_AXIS_UNITS: dict[str, list[tuple[float, float, str]]] = {
    "seconds": [(3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (300, 60, "minutes")],
    "steps": [
        (2e9, 1e9, "billions of steps"),
        (2e6, 1e6, "millions of steps"),
        (5e3, 1e3, "thousands of steps"),
    ],
}
"""For each x metric: the smallest axis range that uses a unit, the unit's size, and its name."""


class Curve(NamedTuple):
    """The mean and range of a metric over runs. Each array is [points]."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    has_all_runs: np.ndarray  # whether x is within the logged range of every run
    run_count: int


def aggregate_runs(runs: Sequence[Sequence[tuple[float, ...]]]) -> Curve:
    """Interpolate each run's sorted (x, y) points onto a common x grid.

    A run that has ended contributes its last value. Omitting it would lower the mean whenever a
    run reached its target return.
    """
    columns = [np.array(points).T for points in runs]
    x = np.unique(np.concatenate([xs for xs, _ in columns]))
    x_ranges = np.array([xs[[0, -1]] for xs, _ in columns])
    kept_x = np.concatenate([x_ranges.ravel(), _find_extreme_x(columns)])
    x = np.union1d(x[:: math.ceil(len(x) / _MAX_POINTS)], kept_x)
    values = np.array([np.interp(x, xs, ys, left=np.nan) for xs, ys in columns])
    mean, low, high = np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)
    has_all_runs = (x >= x_ranges[:, 0].max()) & (x <= x_ranges[:, 1].min())
    return Curve(x, mean, low, high, has_all_runs, len(runs))


def _find_extreme_x(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the x of the lowest and the highest point in each of `_MAX_POINTS` intervals."""
    x, y = np.concatenate(columns, axis=1)
    intervals = np.array_split(np.argsort(x), min(len(x), _MAX_POINTS))
    return x[[rows[select(y[rows])] for rows in intervals for select in (np.argmin, np.argmax)]]


def draw_curves(axes: Axes, curves: Sequence[Curve], x_metric: str) -> list[Any]:
    """Draw each curve's mean and range against `seconds` or `steps`; return the legend handles."""
    from matplotlib import colormaps

    x_max = max(curve.x[-1] for curve in curves)
    units = ((size, name) for threshold, size, name in _AXIS_UNITS[x_metric] if x_max >= threshold)
    unit_size, unit_name = next(units, (1, x_metric))
    colormap = colormaps["turbo"].resampled(len(curves)) if len(curves) > 10 else colormaps["tab10"]
    handles = []
    for index, curve in enumerate(curves):
        x, color = curve.x / unit_size, colormap(index)
        axes.fill_between(x, curve.low, curve.high, color=color, alpha=0.18, linewidth=0)
        axes.plot(x, curve.mean, ":", color=color, marker="o" if len(x) == 1 else "")
        handles += axes.plot(x, np.where(curve.has_all_runs, curve.mean, np.nan), color=color)
    axes.set_xlabel(unit_name if x_metric == "steps" else f"{unit_name} of training")
    axes.set_xlim(left=0)
    return handles


def preload_matplotlib() -> None:
    """Import what `write_run_curve` needs, which takes longer than the drawing."""
    for name in "backends.backend_agg", "figure":
        importlib.import_module(f"matplotlib.{name}")


def write_run_curve(run_directory: Path) -> Path:
    """Plot the mean return against training time to curve.png in `run_directory`.

    Every training session ends with this, so it avoids pyplot, layout engines and slow compression.
    """
    try:
        from matplotlib import rc_context
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
    except ValueError as error:  # an invalid MPLBACKEND must not fail a finished run
        raise RunError(f"cannot draw curve.png: {error}") from None
    with rc_context(CHART_STYLE), warnings.catch_warnings(action="ignore"):  # of missing glyphs
        figure, subtitle = Figure((8, 4.5), dpi=100), "No return yet."
        figure.set_layout_engine("none")  # the user's rcParams may select one
        if points := read_metric_points(run_directory, "seconds", "return_mean"):
            axes = figure.add_axes((0.1, 0.12, 0.87, 0.7))
            draw_curves(axes, [aggregate_runs([points])], "seconds")
            subtitle = f"mean return, ending at {points[-1][1]:,.5g}"
        title = f"{format_value(run_directory.resolve().name)}\n{subtitle}"
        figure.suptitle(title, x=0.025, horizontalalignment="left")
        with atomic_write(path := run_directory / "curve.png") as temporary_path:
            FigureCanvasAgg(figure).print_png(temporary_path, pil_kwargs={"compress_level": 1})
    return path
