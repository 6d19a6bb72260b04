"""Displays a run's progress: a live panel on a terminal, and text lines elsewhere."""

from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from asyncrl.artifacts.metrics_file import MetricsRecord
from asyncrl.config import StopConfig
from asyncrl.loggers.metrics import STAGES
from asyncrl.utils.text import escape_control_characters, format_duration, format_number

_PANEL_WIDTH = 80
_LINE_INTERVAL_SECONDS = 10
_SPARKLINE_WIDTH = 48
_SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"


class Dashboard:
    """`steps` and `seconds` are the run's totals at the start of this training session."""

    def __init__(
        self, title: str, stop_config: StopConfig, console: Console, steps: int, seconds: float
    ) -> None:
        self._title, self._stop_config, self._console = title, stop_config, console
        self._start_steps, self._start_seconds = steps, seconds
        self._returns: list[float] = []
        self._next_line_seconds, self._evaluation = 0.0, ""
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None

    def update(self, record: MetricsRecord) -> None:
        if record["return_mean"] is not None:
            self._returns.append(record["return_mean"])
        if "eval/return_mean" in record:
            mean, steps = format_number(record["eval/return_mean"]), record["eval/steps"]
            self._evaluation = f"{mean} at step {steps:,}"
            if not self._live:
                self._console.out(f"Evaluation: {self._evaluation}")
        if self._live:
            self._live.start()
            self._live.update(self._render_panel(record), refresh=True)
        elif record["seconds"] >= self._next_line_seconds:
            self._next_line_seconds = record["seconds"] + _LINE_INTERVAL_SECONDS - 1
            self._console.out(self._format_line(record))

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _format_line(self, record: MetricsRecord) -> str:
        _, remaining_seconds = self._estimate_progress(record)
        eta = "" if remaining_seconds is None else f"  {format_duration(remaining_seconds)} left"
        return (
            f"{format_duration(record['seconds'])}  {record['steps']:,} steps  "
            f"{record['steps_per_s']:,.0f}/s  return {format_number(record['return_mean'])}  "
            f"lag {record['policy_lag']:.1f}  bottleneck {record['bottleneck']}{eta}"
        )

    def _render_panel(self, record: MetricsRecord) -> RenderableType:
        fraction, remaining_seconds = self._estimate_progress(record)
        eta = "" if remaining_seconds is None else f", {format_duration(remaining_seconds)} left"
        target_return = self._stop_config.target_return
        target = "" if target_return is None else f" of {format_number(target_return)}"
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        table.add_row("time", format_duration(record["seconds"]) + eta)
        table.add_row("steps", f"{record['steps']:,} at {record['steps_per_s']:,.0f} steps/s")
        table.add_row("return", f"[bold]{format_number(record['return_mean'])}[/]{target}")
        table.add_row("", Text(_format_sparkline(self._returns), "green"))
        if "best_member" in record:
            member, generation = record["best_member"], record["generation"]
            table.add_row("best member", f"{member}, in generation {generation}")
        table.add_row("episodes", f"{record['episodes']:,}")
        table.add_row("policy lag", f"{record['policy_lag']:.1f} updates")
        table.add_row("busy", "   ".join(f"{s} {record[f'busy_{s}']:.0%}" for s in STAGES))
        table.add_row("bottleneck", f"[yellow]{record['bottleneck']}")
        if self._evaluation:
            table.add_row("evaluation", self._evaluation)
        if record["restarts"]:
            table.add_row("restarts", f"[yellow]{record['restarts']}")
        bar = ProgressBar(total=None if remaining_seconds is None else 1, completed=fraction)
        title, width = escape_control_characters(self._title), self._console.width
        return Panel(Group(bar, "", table), title=Text(title), width=min(_PANEL_WIDTH, width))

    def _estimate_progress(self, record: MetricsRecord) -> tuple[float, float | None]:
        """Return the completed fraction of the nearest limit, and the seconds remaining."""
        stop_config = self._stop_config
        seconds = record["seconds"] - self._start_seconds
        fractions = [seconds / stop_config.seconds] if stop_config.seconds else []
        if stop_config.steps and (steps := record["steps"] - self._start_steps):
            fractions.append(steps / max(stop_config.steps - self._start_steps, 1))
        fraction = min(1.0, max(fractions, default=0.0))
        return fraction, seconds * (1 - fraction) / fraction if fraction else None


def _format_sparkline(values: Sequence[float]) -> str:
    count = min(len(values), _SPARKLINE_WIDTH)
    points = [values[(i + 1) * len(values) // count - 1] for i in range(count)]
    low, high = min(points, default=0), max(points, default=0)
    scale = (len(_SPARKLINE_BLOCKS) - 1) / (high - low) if high > low else 0
    return "".join(_SPARKLINE_BLOCKS[round((point - low) * scale)] for point in points)
