import csv
from pathlib import Path

import pytest

from asyncrl.results.sweep.grid import read_sweep

STUDIES_DIRECTORY = Path(__file__).parents[1] / "studies"


@pytest.mark.parametrize(
    "path", sorted(STUDIES_DIRECTORY.glob("data/*/results.csv")), ids=lambda p: p.parent.name
)
def test_study_data_contains_only_finished_runs_of_its_sweep(path):
    trials, _ = read_sweep(STUDIES_DIRECTORY / f"{path.parent.name}.toml", Path("out"))
    with path.open() as file:
        runs, statuses = zip(*((r["run"], r["status"]) for r in csv.DictReader(file)), strict=True)
    assert set(runs) <= {trial.name for trial in trials}
    assert set(statuses) == {"finished"}
    with path.with_name("curves.csv").open() as file:
        assert {row["run"] for row in csv.DictReader(file)} == set(runs)
