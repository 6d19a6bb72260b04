import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from asyncrl.results.subprocesses import run_command, run_python

# Like a worker, the child leads its own process group.
START_CHILD = """
import pathlib, subprocess, sys, tempfile, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], process_group=0)
print(child.pid, tempfile.mkdtemp())
pathlib.Path("started").touch()
"""


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("code", "expected_error"),
    [
        ("pass", None),
        ("exit(3)", "exit status 3"),
        ("exit('the last line')", "exit status 1: the last line"),
        ("raise RuntimeError('the cause\\nsome advice')", "exit status 1: RuntimeError: the cause"),
        ("import os; os.kill(os.getpid(), 9)", f"was killed by signal 9 ({signal.strsignal(9)})"),
    ],
)
def test_error_names_cause(code, expected_error):
    with run_python(["-c", code], 60) as result:
        assert result.error == expected_error


def test_hung_process_times_out():
    with run_python(["-c", "import time; time.sleep(600)"], 0.2) as result:
        assert result.error == "timed out after 0.2 s"


def test_orphans_and_temporary_files_are_removed():
    with run_python(["-c", START_CHILD], 60) as result:
        pid, temporary_directory = result.output.split()
        assert Path(temporary_directory).is_dir()
    assert not is_running(pid)
    assert temporary_directory.startswith(str(result.directory))
    assert not result.directory.exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_kills_descendants_and_removes_directory(signal_number):
    outputs = {}

    def raise_signal_twice(directory):
        if (directory / "started").exists():
            outputs[directory] = (directory / "output.txt").read_text()
            signal.raise_signal(signal_number)
            signal.raise_signal(signal_number)
        return False

    arguments = ["-c", f"{START_CHILD}time.sleep(600)"]
    with pytest.raises(KeyboardInterrupt), run_python(arguments, 60, raise_signal_twice):
        pass
    ((directory, output),) = outputs.items()
    assert not directory.exists()
    assert not is_running(output.split()[0])


def test_subprocess_inherits_import_path(tmp_path, monkeypatch):
    (tmp_path / "local_module.py").write_text("print('imported')")
    monkeypatch.syspath_prepend("")
    with run_python(["-m", "local_module"], 60) as result:
        assert result.output == "imported"


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "with run_python(arguments, 4) as result: exit(result.error)",
        "run_command([sys.executable, *arguments], 4)",
    ],
)
def test_suspension_does_not_expire_timeout(statement):
    """The child suspends its parent for longer than the timeout."""
    child = "p = os.getppid(); os.kill(p, SIGSTOP); sleep(5); os.kill(p, SIGCONT); sleep(0.3)"
    arguments = ["-c", f"import os; from signal import *; from time import sleep; {child}"]
    code = f"from asyncrl.results.subprocesses import *\narguments = {arguments}\n{statement}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_hung_command_times_out():
    with pytest.raises(subprocess.TimeoutExpired):
        run_command(["sleep", "600"], 0.2)
