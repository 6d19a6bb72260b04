"""Plots: how runs are grouped into curves, how those are labeled, and invalid input."""

import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from helpers import run_command
from PIL import Image
from toy_runs import write_fake_run

import asyncrl
from asyncrl.plot import plot_runs
from asyncrl.results.plots import plot


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_plot_groups_seeds_and_labels_experiments_by_differing_options():
    write_fake_run("all/a/0", (1, 2), seed=0, lr=0.01, wandb="x", steps=200)
    write_fake_run("all/a/1", (3, 8), seed=1, lr=0.01, eval_seconds=5, gamma=0.99)
    write_fake_run("all/b", lr=0.002, env_kwargs={"level": "hard"})
    write_fake_run("all/c", env="Other", lr=0.5)
    write_fake_run("all/no-returns", (None,), lr=0.7)
    other_axes, toy_axes = plot(["all", "all/a/../a/0"], "a.png", x="steps").axes
    assert get_legend_labels(other_axes) == ["appo"]
    assert get_legend_labels(toy_axes) == [
        "lr=0.002, env_kwargs.level=hard",
        "lr=0.01, env_kwargs.level=unset (2 runs)",
    ]
    assert toy_axes.lines[-1].get_xydata().tolist() == [[100, 2], [200, 5]]
    assert set(toy_axes.collections[-1].get_paths()[0].vertices[:, 1]) == {1, 2, 3, 8}


def test_plot_distinguishes_steps_under_linear_schedule():
    for steps in (100, 200):
        write_fake_run(f"all/{steps}", steps=steps, lr_schedule="linear")
    assert get_legend_labels(plot("all", "a.png").axes[0]) == ["steps=100", "steps=200"]


def test_plot_draws_names_literally_and_preserves_rc_params():
    write_fake_run("run", env=r"$\nonsense$", algo="_hidden $x^$\x1b")
    with matplotlib.rc_context({"text.usetex": True}):
        expected_params = dict(matplotlib.rcParams.copy())
        (axes,) = plot("run", "a.svg").axes
        assert dict(matplotlib.rcParams.copy()) == expected_params
    assert axes.get_title("left") == r"$\nonsense$"
    assert get_legend_labels(axes) == [r"_hidden $x^$\x1b"]


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("missing", {}, "not a directory"),
        ("empty", {}, "contains no run"),
        ("no-returns", {}, "no run has logged"),
        ("run", {"y": "entrpy"}, "did you mean 'entropy'"),
        ("run", {"out": "a.txt"}, "end in .png"),
        ("corrupt", {}, "config.toml is corrupt"),
    ],
)
def test_plot_rejects_invalid_input(directory, options, message):
    write_fake_run("run")
    write_fake_run("no-returns", [None])
    Path("empty").mkdir()
    (write_fake_run("corrupt") / "config.toml").write_text("env = ")
    with pytest.raises((asyncrl.OptionError, asyncrl.RunError), match=message):
        plot(directory, **{"out": "a.png"} | options)
    assert not list(Path().glob("*.*"))


def test_plot_command_accepts_any_metric():
    write_fake_run("run")
    assert run_command("plot", "run --y entropy --out b.png") == (0, "Wrote b.png.\n")
    assert Image.open("b.png").format == "PNG"


def test_plots_and_command_modules_import_neither_torch_nor_pyplot():
    code = """
import sys, asyncrl.plot, asyncrl.evaluate, asyncrl.export, asyncrl.results.plots
assert not {"torch", "matplotlib.pyplot"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_plot_masks_secrets_but_separates_their_experiments():
    for index in range(2):
        kwargs = {"token": f"secret{index}", "url": f"https://me:password{index}@host"}
        write_fake_run(f"all/{index}", env_kwargs=kwargs)
    labels = [" ".join(label.split()) for label in get_legend_labels(plot("all", "a.svg").axes[0])]
    template = "env_kwargs.token=*** #{0}, env_kwargs.url=https://***@host #{0}"
    assert labels == [template.format(1), template.format(2)]


def test_plot_skips_malformed_records():
    lines = ['{"return_mean": 9}', '{"steps": "a", "return_mean": 9}', '["return_mean":', "[]"]
    lines.append(f'{{"steps": {10**400}, "return_mean": 9}}')
    with (write_fake_run("run") / "metrics.jsonl").open("a") as file:
        file.write("\n".join(lines))
    (axes,) = plot("run", "a.png", x="steps").axes
    assert axes.lines[-1].get_xydata().tolist() == [[100, 1], [200, 2]]


def test_plot_of_long_run_keeps_single_record_extremes():
    returns = [0] * 20_000
    returns[7001], returns[13_003] = 5, -3
    write_fake_run("run", returns)
    means = plot("run", "a.png").axes[0].lines[-1].get_ydata()
    assert (min(means), max(means)) == (-3, 5)


def test_default_output_replaces_only_earlier_plot():
    write_fake_run("run")
    Image.new("RGB", (1, 1)).save("curves.png")
    with pytest.raises(asyncrl.OptionError, match=r"pass --out curves\.png"):
        plot_runs(["run"])
    assert Image.open("curves.png").size == (1, 1)
    plot_runs(["run"], out="curves.png")
    previous_contents = Path("curves.png").read_bytes()
    plot_runs(["run"], y="entropy")
    assert Path("curves.png").read_bytes() != previous_contents
