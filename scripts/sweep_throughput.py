"""Sweeps the options that affect throughput, and prints the fastest flags for this machine.

    python scripts/sweep_throughput.py --env dmlab_like --workers 1 2 --envs 64 256
    python scripts/sweep_throughput.py --file studies/throughput.toml

Each trial is measured with simulation only, with inference, and with training. Flags that are not
swept, such as --device cpu, apply to every trial. Repeat the command to resume.
"""

import argparse
import csv
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path

from matplotlib.figure import Figure

from asyncrl.cli import handle_command_errors
from asyncrl.config import Options
from asyncrl.errors import OptionError
from asyncrl.options import format_flag
from asyncrl.results.subprocesses import run_command
from asyncrl.results.sweep.grid import read_sweep
from asyncrl.results.sweep.report import write_csv
from asyncrl.results.sweep.sweep_file import validate_run_count
from asyncrl.utils.hardware import get_allowed_core_count
from asyncrl.utils.masking import SecretMasker, mask_secrets

SWEPT_OPTIONS = ("backend", "mode", "workers", "envs", "ring", "minibatch")
REPORTED_OPTIONS = ("env", *SWEPT_OPTIONS)
STAGES = ("simulation", "inference", "training")
COLUMNS = ("flags", *REPORTED_OPTIONS, *STAGES, "error")
STARTUP_TIMEOUT_SECONDS = 240  # of each trial, in addition to its measurements

type Row = dict[str, str]


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    """Return this script's options, and the remaining flags, which apply to every trial."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--env")
    source.add_argument("--file", type=Path, help="a TOML file of trials, as for sweep.py")
    parser.add_argument("--seconds", type=float, default=4, help="per stage (default: 4)")
    parser.add_argument("--out", type=Path, help="the directory for the CSV file and the plot")
    for name in SWEPT_OPTIONS:
        value_type = str if name in ("backend", "mode") else int
        parser.add_argument(f"--{name}", nargs="+", type=value_type, help="values to sweep")
    options, fixed_flags = parser.parse_known_args()
    if not any(getattr(options, name) for name in ("file", *SWEPT_OPTIONS)):
        core_count = get_allowed_core_count()
        options.workers = sorted({max(1, core_count // 2), max(1, core_count - 2), core_count})
        options.mode, options.envs = ["sync", "async"], [64, 256, 1024]
    name = options.file.stem if options.file else f"throughput-{options.env}"
    options.out = options.out or Path("runs", re.sub(r"[^\w.-]+", "-", name))
    return options, fixed_flags


def list_trial_flags(options: argparse.Namespace, fixed_flags: list[str]) -> list[str]:
    swept_names = [name for name in SWEPT_OPTIONS if getattr(options, name)]
    axes = [[(f"--{name}", str(value)) for value in getattr(options, name)] for name in swept_names]
    cases = [{"env": options.env}]
    if options.file:
        cases = [trial.options for trial in read_sweep(options.file, options.out)[0]]
    validate_run_count([cases, *axes])
    return [
        shlex.join([*format_flags(case), *fixed_flags, *chain(*swept_flags)])
        for case, *swept_flags in product(cases, *axes)
    ]


def format_flags(options: Options) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, bool | dict | tuple):
            yield f"{format_flag(name)}={list(value) if isinstance(value, tuple) else value}"
        else:
            yield from (format_flag(name), str(value))


def measure_trial(flags: str, seconds: float, stages: tuple[str, ...] = STAGES) -> Row:
    """Measure in a subprocess, so that a failure affects no other trial."""
    script = Path(__file__).with_name("throughput_stages.py")
    command = [sys.executable, str(script), str(seconds), ",".join(stages), *shlex.split(flags)]
    timeout = STARTUP_TIMEOUT_SECONDS + 5 * seconds
    try:
        process = run_command(command, timeout)
    except subprocess.TimeoutExpired:
        return {"flags": flags, "error": f"timed out after {timeout:.0f} s"}
    if process.returncode:
        last_line = SecretMasker(command).mask_text(process.stderr).strip().rpartition("\n")[2]
        return {"flags": flags, "error": f"exit status {process.returncode}: {last_line}"}
    result = json.loads(process.stdout.splitlines()[-1])
    return {"flags": flags} | {name: str(result[name]) for name in (*REPORTED_OPTIONS, *stages)}


def read_rows(path: Path) -> dict[str, Row]:
    """Return the rows that `write_rows` wrote, by their flags."""
    if not path.exists():
        if (plot_path := path.with_suffix(".png")).exists():
            raise OptionError(f"{plot_path} is not from this script; choose another --out")
        return {}
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        if (reader := csv.DictReader(file)).fieldnames != list(COLUMNS):
            raise OptionError(f"{path} is not from this script; choose another --out")
        rows = [row | {"flags": f"--{row['flags']}"} for row in reader]
    return {row["flags"]: row for row in rows}


def write_rows(path: Path, rows: list[Row]) -> None:
    """Omit the flags' leading dashes, which a spreadsheet would parse as a formula."""
    rows = [row | {"flags": row["flags"].removeprefix("--")} for row in rows]
    write_csv(path, [COLUMNS, *(map(row.get, COLUMNS) for row in rows)])


def plot_rates(rows: list[Row], title: str, path: Path) -> None:
    varied_names = [name for name in REPORTED_OPTIONS if len({row[name] for row in rows}) > 1]
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, stage in enumerate(STAGES, -1):
        positions = [index + 0.28 * offset for index in range(len(rows))]
        label = "simulation only" if stage == "simulation" else f"with {stage}"
        bars = axes.barh(positions, [int(row[stage]) for row in rows], 0.26, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    labels = [", ".join(f"{name} {row[name]}" for name in varied_names or ["envs"]) for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("steps per second")
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(STAGES))
    figure.savefig(path, dpi=120)


def main() -> None:
    options, fixed_flags = parse_flags()
    csv_path = options.out / "throughput.csv"
    rows, commands = read_rows(csv_path), list_trial_flags(options, fixed_flags)
    trial_flags = [shlex.join(mask_secrets(shlex.split(command))) for command in commands]
    for command, flags in zip(commands, trial_flags, strict=True):
        if flags not in rows or rows[flags].get("error"):
            rows[flags] = measure_trial(command, options.seconds) | {"flags": flags}
            write_rows(csv_path, list(rows.values()))
        row = rows[flags]
        result = row.get("error") or ", ".join(f"{stage} {int(row[stage]):,}" for stage in STAGES)
        print(f"{flags}\n    {result}", flush=True)
    if not (valid_rows := [rows[flags] for flags in trial_flags if not rows[flags].get("error")]):
        sys.exit("every trial failed")
    plot_rates(valid_rows, options.env or options.file.name, csv_path.with_suffix(".png"))
    best_row = max(valid_rows, key=lambda row: int(row["training"]))
    print(f"Wrote {csv_path} and its plot. The fastest, at {int(best_row['training']):,} steps/s:")
    print(f"    python -m asyncrl.train {best_row['flags']}")


if __name__ == "__main__":
    with handle_command_errors(interrupt_status=1):
        try:
            main()
        except KeyboardInterrupt:
            sys.exit("interrupted; repeat the command to resume")
