"""The lifetime and the output of worker processes."""

import ast
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    ASYNC_FLAGS,
    CARTPOLE_FLAGS,
    FAULT_INJECTION_FLAGS,
    SYNC_FLAGS,
    fit_small_run,
    list_session_processes,
    mark_slow,
    start_command,
    wait_for_exit,
    wait_for_training,
    wait_until,
)
from toy_envs import CounterEnv, is_first_call

import asyncrl

PACKAGE_DIRECTORY = Path(asyncrl.__file__).parent
PROCESS_CONSTRUCTORS = {"Process", "Pool", "Manager", "ProcessPoolExecutor", "spawn", "fork"}


def references_process_constructor(node):
    match node:
        case ast.Attribute(value=ast.Name(id="psutil")):  # its `Process` only inspects one
            return False
        case ast.Attribute(attr=name):
            return name in PROCESS_CONSTRUCTORS
        case ast.ImportFrom(module=str(module), names=aliases) if not module.startswith("asyncrl"):
            return any(alias.name in PROCESS_CONSTRUCTORS for alias in aliases)
    return False


def test_only_process_module_creates_multiprocessing_processes():
    paths = [
        str(path.relative_to(PACKAGE_DIRECTORY))
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(map(references_process_constructor, ast.walk(ast.parse(path.read_text()))))
    ]
    assert paths == ["parallel/process.py"]


@pytest.mark.parametrize("mode_flags", [mark_slow(SYNC_FLAGS), ASYNC_FLAGS])
def test_killed_parent_leaves_no_process_or_shared_memory_and_run_resumes(mode_flags):
    flags = f"{CARTPOLE_FLAGS} {mode_flags} --checkpoint-seconds 0.01"
    with start_command("train", flags) as process:
        wait_for_training()
        members = list_session_processes(process)
        maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in members)
        shared_mappings = [line for line in maps.splitlines() if "/dev/shm/" in line]
        process.kill()
        assert "Traceback" not in wait_for_exit(process)[1]
    assert shared_mappings
    assert all(line.endswith("(deleted)") for line in shared_mappings)
    assert asyncrl.fit(run_dir="run", seconds=0.1, mode="serial", workers=1).steps > 1024


@pytest.mark.slow
def test_worker_that_hangs_with_gil_does_not_outlive_parent():
    Path("hang.toml").write_text('[env_kwargs]\nfault = "hang with the GIL"')
    flags = f"{FAULT_INJECTION_FLAGS} {ASYNC_FLAGS} --config hang.toml"
    with start_command("train", flags) as process:
        wait_until(Path("hanging").exists)
        process.kill()
        assert wait_for_exit(process)[0] == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("crashes", [True, False])
def test_env_subprocess_ends_with_its_worker(crashes):
    class SubprocessEnv(CounterEnv):
        def step(self, action):
            if is_first_call():
                self.simulator = subprocess.Popen(["sleep", "60"], start_new_session=not crashes)
                Path("pid").write_text(str(self.simulator.pid))
                if crashes:
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    assert fit_small_run(SubprocessEnv, mode="async", steps=64).restarts == crashes
    status = Path("/proc", Path("pid").read_text(), "status")
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.slow
def test_script_needs_no_main_guard():
    Path("script.py").write_text(
        "import asyncrl, gymnasium\n"
        "print('once')\n"
        "asyncrl.fit(lambda: gymnasium.make('CartPole-v1'), steps=1, mode='sync', workers=2)\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.count("once") == 1


@pytest.mark.slow
def test_worker_output_on_terminal_is_printed_above_dashboard():
    Path("printing_env.py").write_text(
        "from toy_envs import CounterEnv\n"
        "class PrintingEnv(CounterEnv):\n"
        "    def step(self, action):\n"
        "        print('[b]hello')\n"
        "        return super().step(action)\n"
    )
    flags = "--env printing_env:PrintingEnv --device cpu --envs 1 --rollout 2 --seconds 0.5"
    parent_descriptor, child_descriptor = pty.openpty()
    command = [sys.executable, "-m", "asyncrl.train", *flags.split()]
    environment = {name: value for name, value in os.environ.items() if "TTY_" not in name}
    with subprocess.Popen(command, stdout=child_descriptor, env=environment | {"TERM": "xterm"}):
        os.close(child_descriptor)
        output = b""
        with suppress(OSError):  # a terminal signals the end of its output with EIO
            while True:
                output += os.read(parent_descriptor, 1 << 16)
    os.close(parent_descriptor)
    assert b"\x1b[2K[b]hello\r\n" in output  # the dashboard is erased first
