"""Joins a Ray cluster, or starts one that no other machine can reach."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import ray
from ray.exceptions import AuthenticationError, RayError

from asyncrl.errors import OptionError, RunError
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, PolledTimer
from asyncrl.parallel.signals import WARNING_SIGNALS, block_signals
from asyncrl.parallel.watchdog import call_in_daemon_thread

_CONNECT_TIMEOUT_SECONDS = 5
_HEAD_TIMEOUT_SECONDS = 30.0  # after 60 s, Ray ends this process without running any handler
CLOSE_TIMEOUT_SECONDS = 5.0


def call_head[Result](
    function: Callable[[], Result],
    on_poll: Callable[[], None] = lambda: None,
    timeout_seconds: float | None = None,
) -> Result:
    """Call a `function` that needs Ray's head node. Without the head, Ray blocks in native code.

    Raises:
        RunError: If the call fails or times out.
    """
    timeout_seconds = timeout_seconds or _HEAD_TIMEOUT_SECONDS
    future, timer = call_in_daemon_thread(function), PolledTimer()
    while not wait([future], POLL_TIMEOUT_SECONDS).done:
        on_poll()
        if timer.poll_seconds() > timeout_seconds:
            raise RunError(f"the Ray head node has not responded for {timeout_seconds:g} s")
    try:
        return future.result()
    except RayError as error:
        raise RunError(f"a call of the Ray head node failed: {error}") from None


@contextmanager
def connect_to_ray(address: str, core_count: int) -> Iterator[None]:
    """Connect to `address` until exit. An existing connection is reused and left open."""
    if ray.is_initialized():
        yield
        return
    with restrict_to_loopback() if address == "local" else nullcontext():
        try:
            # Ray's processes are in this process group, and must survive its signals.
            with _preserve_sigterm_handler(), block_signals([signal.SIGHUP, *WARNING_SIGNALS]):
                if address == "local":
                    ray.init(address, num_cpus=core_count, logging_level=logging.ERROR)
                else:
                    _join_cluster(address)
            yield
        finally:
            with suppress(RunError):
                call_head(ray.shutdown)


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make Ray services that start in the body listen on loopback only, and report no usage.

    Ray's dashboard process is not started: even with the dashboard and reporting disabled, it would
    query cloud metadata addresses.
    """
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it selects loopback on any OS
        "RAY_worker_niceness": "0",  # at Ray's default of 15, envs would wait for its services
    }
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read once, on import
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _join_cluster(address: str) -> None:
    try:
        if address != "auto":  # Ray would retry for minutes
            host, _, port = address.rpartition(":")
            if not (host and port.isdigit()) or "/" in host:
                raise OptionError(f"--ray takes local, auto or HOST:PORT, not {address!r}")
            socket.create_connection(
                (host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS
            ).close()
        ray.init(address, logging_level=logging.ERROR)
    except AuthenticationError:  # an `OSError`, whose message suggests disabling authentication
        raise OptionError(
            f"this machine has no valid token for the Ray cluster at {address}; copy the output of "
            "`ray get-auth-token` on its head node to ~/.ray/auth_token, and match RAY_AUTH_MODE"
        ) from None
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot connect to a Ray cluster at {address}: {error}") from None


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Ray's handler would end the run without a checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
