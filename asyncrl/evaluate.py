"""The `asyncrl evaluate` command."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from asyncrl.cli import handle_command_errors
from asyncrl.config import Backend
from asyncrl.utils.text import escape_control_characters

if TYPE_CHECKING:
    from asyncrl.evaluation.evaluator import EvaluationResult


def evaluate_run(
    run_dir: Annotated[str, tyro.conf.arg(metavar="RUN_DIR")],
    /,
    episodes: int = 100,
    video: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    checkpoint: Literal["latest", "best"] = "latest",
    greedy: bool = False,
    json: bool = False,
    backend: Backend = "auto",
    seed: int = 0,
    max_steps: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    workers: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    member: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    opponent: Annotated[str | None, tyro.conf.arg(metavar="RUN_DIR")] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    stall_seconds: Annotated[float | None, tyro.conf.arg(metavar="FLOAT")] = None,
    trust_code: bool = False,
) -> None:
    """Evaluate a run's agent on episodes that it was not trained on.

    Args:
        run_dir: The run directory.
        episodes: Number of episodes.
        video: Also record one episode to this .mp4 or .gif file.
        checkpoint: best has the highest mean return in training.
        greedy: Select the most probable action instead of sampling one.
        json: Print the result as one JSON object.
        backend: The env's implementation.
        seed: Seeds the episodes and the actions.
        max_steps: Truncate episodes at this length.
        workers: Maximum number of processes. By default, one per allowed core.
        member: Index of a population member. By default, the best one.
        opponent: Controls the other sides of a multi-agent env: a run directory, or random.
        device: Runs the network. auto is the GPU, if there is one, for images and CUDA envs.
        stall_seconds: Fail if one call of an env takes this long. By default, the run's value.
        trust_code: Import and call the code that the runs name, whoever trained them.
    """
    from asyncrl.results.evaluation import evaluate

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame must not require a display
    with redirect_stdout(sys.stderr):  # an env's output must not corrupt the JSON
        result = evaluate(
            run_dir, episodes, checkpoint=checkpoint, backend=backend, greedy=greedy, seed=seed,
            max_steps=max_steps, workers=workers, video=video, member=member, opponent=opponent,
            device=device, stall_seconds=stall_seconds, trust_code=trust_code,
        )  # fmt: skip
    text = dumps(asdict(result)) if json else _format_result(result)
    sys.stdout.write(f"{text}\n")  # one write, because a reader such as `head` may close the pipe


def _format_result(result: EvaluationResult) -> str:
    headline = f"Mean return {result.return_mean:,.5g}"
    if interval := result.return_ci95:
        headline += f", with a 95% confidence interval of {interval[0]:,.5g} to {interval[1]:,.5g}"
    team_means = ", ".join(f"{name} {mean:,.5g}" for name, mean in result.team_returns.items())
    rows = {
        "episodes": f"{result.episodes:,}, of {result.length_mean:,.0f} steps on average",
        "truncated": result.episodes_cut and f"{result.episodes_cut:,} of them, by --max-steps",
        "teams": len(result.team_returns) > 1 and escape_control_characters(team_means),
        "outcomes": ", ".join(f"{count:,} {name}" for name, count in result.outcomes.items()),
        "returns": f"{min(result.returns):,.5g} to {max(result.returns):,.5g}, "
        f"with a standard deviation of {result.return_std:,.5g}",
        "checkpoint": f"after {result.steps:,} steps of training",
        "backend": result.backend,
        "device": result.device != "cpu" and result.device,
    }
    lines = [f"{headline}.", *(f"  {label:12}{text}" for label, text in rows.items() if text)]
    if video := result.video:
        extent = "an episode of" if video.whole else "an episode's first"
        summary = f"{extent} {video.length:,} steps, return {video.score:,.5g}"
        lines.append(f"Wrote {video.path}: {summary}.")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_command_errors(interrupt_status=1):
        config = [tyro.conf.FlagCreatePairsOff]
        tyro.cli(evaluate_run, args=arguments, prog="asyncrl evaluate", config=config)


if __name__ == "__main__":
    main()
