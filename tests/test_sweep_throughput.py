import csv
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[1] / "scripts" / "sweep_throughput.py"


def run_sweep(flags):
    command = [sys.executable, SCRIPT_PATH, *flags.split(), "--seconds", "0.2", "--out", "out"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    with Path("out/throughput.csv").open() as file:
        return output, list(csv.DictReader(file))


@pytest.mark.slow
def test_sweep_continues_after_failed_trial_and_reuses_measurements():
    flags = "--env CartPole-v1 --hidden=[8] --device cpu --workers 2 --minibatch 100 256"
    output, (failed_row, measured_row) = run_sweep(flags)
    assert "must divide" in failed_row["error"]
    assert min(int(measured_row[stage]) for stage in ("simulation", "inference", "training")) > 0
    assert output.endswith("-v1 '--hidden=[8]' --device cpu --workers 2 --minibatch 256\n")
    assert Path("out/throughput.png").read_bytes().startswith(b"\x89PNG")

    toml = 'env = "CartPole-v1"\nhidden = [8]\n[cases.a]\ndevice = "cpu"\nworkers = 2'
    Path("same.toml").write_text(toml)
    assert run_sweep("--file same.toml --minibatch 256")[1] == [failed_row, measured_row]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["throughput.csv", "throughput.png"])
def test_file_of_user_is_not_replaced(name):
    Path(name).write_text("flags\n")
    command = [sys.executable, SCRIPT_PATH, "--env", "CartPole-v1", "--envs", "4", "--out", "."]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, f"{name} is not from this script" in process.stderr) == (2, True)
    assert Path(name).read_text() == "flags\n"
