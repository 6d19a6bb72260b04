"""The `asyncrl plot` command."""

from collections.abc import Sequence
from typing import Annotated, Literal

import tyro

from asyncrl.cli import handle_command_errors
from asyncrl.errors import OptionError


def plot_runs(
    run_directories: Annotated[list[str], tyro.conf.arg(metavar="RUN_DIR...")],
    /,
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    x: Literal["seconds", "steps"] = "seconds",
    y: Annotated[str, tyro.conf.arg(metavar="METRIC")] = "return_mean",
) -> None:
    """Plot learning curves. Runs that differ only in their seed are aggregated into one curve.

    Args:
        run_directories: Run directories, or directories to search for runs.
        out: The .png, .svg or .pdf file to write. By default, curves.png.
        x: Training time, or env steps.
        y: Any numeric metric in metrics.jsonl.
    """
    if not run_directories:
        raise OptionError("specify a run directory, or a directory that contains runs")
    from asyncrl.results.plots import plot, validate_default_output

    if out is None:
        validate_default_output(out := "curves.png")
    plot(run_directories, out, x, y)
    print(f"Wrote {out}.")


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_command_errors(interrupt_status=1):
        tyro.cli(plot_runs, args=arguments, prog="asyncrl plot")


if __name__ == "__main__":
    main()
