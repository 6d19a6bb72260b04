import json
import signal
import time
from pathlib import Path

import pytest
from helpers import CARTPOLE_FLAGS, read_metrics, start_command, wait_for_exit, wait_for_training


@pytest.mark.slow
def test_suspended_time_counts_neither_as_training_nor_as_cost():
    """If it counted, the run would stop on waking, with more seconds than the suspension lasted."""
    with start_command("train", f"{CARTPOLE_FLAGS} --mode serial --seconds 5") as process:
        wait_for_training()
        process.send_signal(signal.SIGSTOP)
        time.sleep(12)
        process.send_signal(signal.SIGCONT)
        assert wait_for_exit(process)[0] == 0
        lifetime_seconds = time.time() - process.create_time()
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["stopped_by"] == "seconds"
    assert 5 <= summary["seconds"] == read_metrics("run")[-1]["seconds"] < 12
    assert summary["wall_seconds"] < lifetime_seconds - 11
