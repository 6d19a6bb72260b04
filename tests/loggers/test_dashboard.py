import io

from helpers import fit_small_run, read_metrics
from rich.console import Console

from asyncrl.config import StopConfig
from asyncrl.loggers.dashboard import Dashboard


def test_panel_fits_80_columns_and_does_not_interpret_markup_in_title():
    fit_small_run(steps=320)
    console = Console(file=io.StringIO(), force_terminal=True, width=80, record=True, _environ={})
    dashboard = Dashboard("appo on [red]x[/]", StopConfig(steps=640), console, steps=0, seconds=0)
    dashboard.update(read_metrics("run")[-1] | {"seconds": 75, "bottleneck": "envs"})
    dashboard.close()
    text = console.export_text()
    for expected in ["appo on [red]x[/]", "0:01:15, 0:01:15 left", "bottleneck  envs"]:
        assert expected in text
