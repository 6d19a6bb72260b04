"""Creates run directories for the tests of the tools that read them."""

import json
from pathlib import Path

import tomli_w
from helpers import fit_small_run


def train_run(env, **options):
    """Train on one small batch, and return the run directory."""
    return fit_small_run(env, **{"steps": 32} | options).dir


def write_fake_run(name, returns=(1, 2), **options):
    """Write config.toml and one metrics record per item of `returns`; return the run directory."""
    directory = Path(name)
    directory.mkdir(parents=True)
    (directory / "config.toml").write_text(tomli_w.dumps({"env": "Toy"} | options))
    records = [
        {"seconds": 2 * index, "steps": 100 * index, "return_mean": value, "entropy": 0.5}
        for index, value in enumerate(returns, 1)
    ]
    (directory / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    return directory
