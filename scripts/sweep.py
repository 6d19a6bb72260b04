"""Trains a grid of options and seeds from one TOML file, then writes a table and a plot.

    python scripts/sweep.py examples/sweep.toml --parallel 2

The file contains options as for `train --config`, a [grid] table of the values to sweep, and
optional [cases.NAME] tables of options that vary together. Repeat the command to resume: finished
runs are skipped, and the others continue from their checkpoints.
"""

import argparse
import signal
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from asyncrl.cli import handle_command_errors
from asyncrl.errors import RunError, require_extra
from asyncrl.utils.text import format_value

if TYPE_CHECKING:  # the functions import these modules lazily, so that --help loads no torch
    from asyncrl.results.sweep.local_executor import TrialResults
    from asyncrl.results.sweep.trial import Trial


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the sweep's TOML file")
    parser.add_argument("--out", type=Path, help="the sweep directory (default: runs/FILE_STEM)")
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="concurrent runs (default: 1, or 256 on Slurm)"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs as a job array")
    flags = parser.parse_args()
    if flags.parallel is not None and flags.parallel < 1:
        parser.error("--parallel must be positive")
    flags.out = (flags.out or Path("runs", flags.file.stem)).expanduser()
    return flags


def prepare_sweep(flags: argparse.Namespace) -> tuple[list[Trial], TrialResults]:
    """Return all trials, and a generator that runs the unfinished ones.

    No file is written until every trial is validated.
    """
    from asyncrl.results.sweep.sweep_file import read_sweep_file

    read_sweep_file(flags.file)  # rejects an invalid file before torch is imported
    from asyncrl.results.sweep.grid import read_sweep, validate_trials
    from asyncrl.results.sweep.local_executor import partition_cores, run_locally
    from asyncrl.results.sweep.report import validate_sweep_directory
    from asyncrl.utils.hardware import get_allowed_core_count

    trials, slurm_settings = read_sweep(flags.file, flags.out)
    validate_sweep_directory(flags.out, trials)
    concurrency, core_count = min(flags.parallel or 1, len(trials)), get_allowed_core_count()
    validate_trials(trials, max(1, core_count // concurrency), is_remote=flags.slurm)
    if flags.slurm:
        require_extra("--slurm", "submitit", "slurm")
        from asyncrl.results.sweep.slurm_executor import create_executor, run_on_slurm

        executor = create_executor(flags.out, slurm_settings, flags.parallel)
    for trial in trials:
        trial.write_options()
    pending = [trial for trial in trials if not trial.is_finished]
    print(f"{len(pending)} of {len(trials)} runs pending, in {flags.out}", flush=True)
    if flags.slurm:
        return trials, run_on_slurm(pending, executor)
    return trials, run_locally(pending, partition_cores(concurrency, core_count))


def wait_for_trials(results: TrialResults) -> dict[str, str]:
    """Print each trial's status as it exits, and return the error messages by trial name."""
    errors = {}
    with closing(results):
        for trial, error in results:
            if error:
                errors[trial.name] = error
                print(f"  failed    {trial.name}: {format_value(error)}", flush=True)
            else:
                print(f"  finished  {trial.name}", flush=True)
    return errors


def write_report(trials: Sequence[Trial], errors: dict[str, str], sweep_directory: Path) -> None:
    from rich.console import Console

    from asyncrl.artifacts.metrics_file import read_metric_points
    from asyncrl.results.plots import plot
    from asyncrl.results.sweep.report import build_summary_table, write_curves, write_results

    Console().print(build_summary_table(trials))
    write_results(sweep_directory / "results.csv", trials, errors)
    write_curves(sweep_directory / "curves.csv", trials)
    print(f"Wrote results.csv and curves.csv in {sweep_directory}.")
    runs = [trial.directory for trial in trials]
    if runs_with_returns := [r for r in runs if read_metric_points(r, "steps", "return_mean")]:
        path = sweep_directory / "curves.png"
        plot(runs_with_returns, path, x="seconds" if "seconds" in trials[0].options else "steps")
        print(f"Wrote {path}.")


def main() -> None:
    flags = parse_flags()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with handle_command_errors(interrupt_status=1):
        try:
            trials, results = prepare_sweep(flags)
            errors = wait_for_trials(results)
        except KeyboardInterrupt:
            raise RunError("interrupted; repeat the command to resume") from None
        write_report(trials, errors, flags.out)
        if errors:
            raise RunError(f"{len(errors)} of {len(trials)} runs failed; see {flags.out / 'logs'}")


if __name__ == "__main__":
    main()
