"""The result of `fit`, and the messages at the start and end of a training session."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from textwrap import shorten

from rich.filesize import decimal

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.config import Config
from asyncrl.envs.factory import is_importable
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.loggers.resource_usage import ResourceUsage
from asyncrl.utils.text import format_duration, format_number

_STOP_MESSAGES = {
    "steps": "Reached the step limit",
    "seconds": "Reached the time limit",
    "target_return": "Reached the target return",
    "callback": "Stopped by the callback",
    "interrupt": "Stopped on request",
}


@dataclass(frozen=True)
class Run:
    """The result of `fit`. Steps, seconds, restarts and cost include earlier training sessions."""

    dir: Path
    config: Config
    stopped_by: str  # "steps", "seconds", "target_return", "callback" or "interrupt"
    steps: int
    seconds: float
    return_mean: float | None
    restarts: int
    cost: ResourceUsage

    @classmethod
    def from_checkpoint(cls, last: Checkpoint, stopped_by: str) -> Run:
        config, returns = last.config, last.learner["recent_returns"]
        totals = last.steps, last.seconds, fmean(returns) if returns else None, last.restarts
        return cls(Path(str(config.run_dir)), config, stopped_by, *totals, last.cost)

    def to_json(self) -> str:
        values = {k: v for k, v in vars(self).items() if k not in ("dir", "config", "cost")}
        return json.dumps(values | self.cost, indent=2) + "\n"


def format_start_message(config: Config, resumed_step: int | None, env: ResolvedEnv) -> str:
    action = "Training into" if resumed_step is None else f"Resuming at step {resumed_step:,} in"
    workers = "1 worker" if config.workers == 1 else f"{config.workers} workers"
    if config.ray:
        workers = f"sampling on Ray ({config.ray})"
    workers += f", {config.learners} learners" if config.learners > 1 else ""
    lines = [
        f"{action} {config.run_dir}",
        f"{config.envs} envs on the {config.backend} backend, {config.mode} mode, {workers}, "
        f"{config.device} in {config.precision}",
    ]
    if config.policies > 1:
        lines.append(f"A population of {config.policies}; the return shown is its best member's")
    for team in env.spec.teams:
        lines.append(f"Team {team.name} has one policy for {shorten(', '.join(team.agents), 60)}")
    if env.ignored_keys:
        lines.append(f"The agent does not observe {', '.join(env.ignored_keys)}")
    return "\n".join(lines)


def format_end_message(run: Run) -> str:
    duration = format_duration(run.seconds)
    lines = [
        f"{_STOP_MESSAGES[run.stopped_by]} after {run.steps:,} steps in {duration}.",
        "There is no mean return yet: the first episodes have not all ended."
        if run.return_mean is None
        else f"The latest episodes have a mean return of {format_number(run.return_mean)}.",
        _format_cost(run.cost),
    ]
    if run.restarts:
        lines.append(f"Restarts after failures: {run.restarts}; see {run.dir / 'log.txt'}.")
    if not is_importable(run.config.env):
        return "\n".join([*lines, f"  Use it:  asyncrl.load({str(run.dir)!r})"])
    directory = shlex.quote(str(run.dir))
    limit_flags = {"steps": f" --steps {2 * run.steps}", "target_return": " --seconds 600"}
    limit_flag = limit_flags.get(run.stopped_by, "")
    lines.append(f"  Evaluate:    python -m asyncrl.evaluate {directory}")
    lines.append(f"  Train more:  python -m asyncrl.train --run-dir {directory}{limit_flag}")
    return "\n".join(lines)


def _format_cost(cost: ResourceUsage) -> str:
    gpu = f", {cost['gpu_seconds']:,.0f} GPU seconds" if cost["gpu_seconds"] else ""
    text = (
        f"It has used {cost['cpu_seconds']:,.0f} CPU seconds{gpu} and at most "
        f"{decimal(cost['peak_memory_bytes'])} of memory."
    )
    if "energy_kwh" in cost:
        watt_hours, grams = (format_number(cost[key] * 1000) for key in ("energy_kwh", "co2_kg"))
        text += f"\nEnergy: {watt_hours} Wh (estimated share). CO2: {grams} g (estimated)."
    return text
