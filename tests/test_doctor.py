"""`asyncrl doctor`, through its command line."""

import json
import os
import signal
from pathlib import Path

import pytest
from helpers import run_command, start_command, wait_for_exit, wait_until


def test_broken_torch_fails_its_checks_and_report_continues():
    Path("torch.py").write_text("raise ImportError('libtorch is corrupt')")  # shadows the library
    status, output = run_command("__main__", "doctor --json --only mode/serial")
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert (status, checks["memory"]["status"]) == (1, "passed")
    for name in "torch", "cpu/mode/serial":
        assert checks[name]["status"] == "failed"
        assert checks[name]["detail"] == "exit status 1: ImportError: libtorch is corrupt"
    assert checks["cuda/mode/serial"]["status"] == "skipped"


@pytest.mark.parametrize("flags", ["--seconds 0", "--only tpu --json"])
def test_invalid_option_exits_with_2(flags):
    status, output = run_command("doctor", flags)
    assert (status, output.count("\n")) == (2, 1)
    assert output.startswith(f"asyncrl: {flags.split()[0]}")


@pytest.mark.slow
def test_replay_algorithm_passes_with_its_throughput(device):
    status, output = run_command("doctor", f"--json --only {device}/algo/apex")
    report = json.loads(output)
    assert status == bool(report["failed"])
    assert report["checks"][-1]["status"] == "passed", output
    assert report["checks"][-1]["steps_per_s"] > 0
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_sigint_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start_command("doctor", "--only cpu/mode/async --seconds 600") as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("*/run/*.jsonl")))
        descendants = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        status, output = wait_for_exit(process)
    assert (status, "Traceback" in output, len(descendants) > 2) == (1, False, True)
    wait_until(lambda: not any(child.is_running() for child in descendants), timeout_seconds=10)
    assert not list(tmp_path.iterdir())
