"""Creating an env in the main process."""

import socket
import threading
import time
from functools import partial

import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import fit_small_run, mark_slow
from toy_envs import CounterEnv

from asyncrl.envs import probe
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError


@pytest.mark.parametrize(
    ("mode", "is_vector"), [("serial", False), ("serial", True), mark_slow("async", False)]
)
def test_env_that_binds_fixed_port_trains_with_one_env(mode, is_vector):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()

    class ServerEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            self.server = socket.create_server(address)

        def close(self):
            self.server.close()

    make_env = (lambda num_envs: SyncVectorEnv([ServerEnv] * num_envs)) if is_vector else ServerEnv
    run = fit_small_run(make_env, envs=1, steps=32, mode=mode)
    assert (run.return_mean, run.restarts) == (3, 0)
    socket.create_server(address).close()  # the run has released the port


def test_slow_env_is_created_once_with_message(monkeypatch):
    events, has_message = [], threading.Event()
    monkeypatch.setattr(probe, "_NOTICE_DELAY_SECONDS", 0.05)

    class Logger:
        def warning(self, message):
            events.append(message.split()[0])
            has_message.set()

    class SlowEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            has_message.wait(60)
            events.append("created")

        def close(self):
            events.append("closed")

    monkeypatch.setattr(probe, "log", Logger())
    fit_small_run(SlowEnv, envs=1, steps=16)
    assert events == ["Waiting", "created", "closed"]


def test_slow_factory_that_returns_one_env_is_rejected():
    def get_env(env):
        time.sleep(0.05)
        return env

    with pytest.raises(OptionError, match="the same env each time"):
        resolve_env(partial(get_env, CounterEnv()), {}).backends["gymnasium"](2)
