"""Reading metrics, aggregating them over runs, and drawing a run's curve.png."""

import subprocess
import sys
import warnings

import matplotlib
import numpy as np
import pytest
from PIL import Image
from toy_runs import write_fake_run

from asyncrl.artifacts.curves import aggregate_runs, write_run_curve
from asyncrl.artifacts.metrics_file import read_metric_points, read_records


def test_aggregate_runs_extends_ended_run_with_its_last_value():
    curve = aggregate_runs([[(0, 0), (2, 10)], [(1, 2), (3, 4), (4, 6)]])
    assert curve.x.tolist() == [0, 1, 2, 3, 4]
    assert curve.mean.tolist() == [0, 3.5, 6.5, 7, 8]
    assert curve.has_all_runs.tolist() == [False, True, True, False, False]


def test_read_metric_points_skips_invalid_and_truncated_records():
    run_directory = write_fake_run("run", (None, 1, float("nan"), "text", 5))
    with (run_directory / "metrics.jsonl").open("ab") as file:
        file.write(b'[]\n\xff\n{"steps": 600, "eval": 7}\n{"steps": 700, "return_mean": 6')
    assert len(read_records(run_directory)) == 6
    assert read_metric_points(run_directory, "steps", "return_mean") == [(200, 1), (500, 5)]
    assert read_metric_points(run_directory, "steps", "eval") == [(600, 7)]


def test_read_metric_points_subsamples_but_keeps_first_and_last_record():
    points = read_metric_points(
        write_fake_run("run", range(30_001)), "steps", "return_mean", max_count=2000
    )
    assert (points[0][1], points[-1][1]) == (0, 30_000)
    assert 1000 < len(points) < 2010


@pytest.mark.parametrize("returns", [[None], [0], [-7.5] * 3, [1e-9, 3e-9], [-1e12, 5]])
def test_run_curve_follows_returns(returns):
    pixels = np.array(Image.open(write_run_curve(write_fake_run("run", returns))), int)
    rows, columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 80)  # the blue pixels
    assert bool(len(rows)) == (returns != [None])
    if len(set(returns)) > 1:
        assert rows[columns.argmin()] - rows[columns.argmax()] > 200


def test_run_curve_draws_any_name_silently_and_preserves_rc_params(caplog):
    run_directory = write_fake_run("$\\nonsense$ 迷路 \x1b")
    user_settings = {"text.usetex": True, "figure.autolayout": True, "savefig.bbox": "tight"}
    with matplotlib.rc_context(user_settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected_params = dict(matplotlib.rcParams.copy())
        path = write_run_curve(run_directory)
        assert dict(matplotlib.rcParams.copy()) == expected_params
    assert (caught, caplog.text) == ([], "")
    assert np.array(Image.open(path)).shape[:2] == (450, 800)


def test_curves_module_imports_matplotlib_lazily_and_never_torch_or_pyplot():
    write_fake_run("run")
    code = """
import pathlib, sys
from asyncrl.artifacts.curves import write_run_curve
assert "matplotlib" not in sys.modules
write_run_curve(pathlib.Path("run"))
assert not {"torch", "matplotlib.pyplot"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_curve_raises_run_error_for_invalid_mplbackend(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "invalid")
    code = "import asyncrl.artifacts.curves as c, pathlib; c.write_run_curve(pathlib.Path())"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RunError: cannot draw curve.png" in process.stderr
