"""Targets for worker processes. This module imports no torch, so they start quickly."""

import os
import signal
import sys
import time
from contextlib import closing

from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import worker_context
from asyncrl.parallel.supervisor import Restart, Supervisor


def send_and_return(message, result):
    worker_context.get().send_message(message)
    return result


def fail(fault, is_initialized=True):
    worker_context.get().set_initialized(is_initialized)
    match fault:
        case "raise":
            raise ZeroDivisionError("the worker's message")
        case "run error":
            raise RunError("the message for the user")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            sys.exit()
        case "hang":
            time.sleep(600)


def supervise_child(target, *arguments):
    """Run `target` in a nested worker until it ends, without restarting it."""
    with closing(Supervisor.from_worker_context(timeout_seconds=60)) as supervisor:
        supervisor.start_worker("the child", target, *arguments, on_failure=Restart(lambda: None))
        while supervisor.worker_names:
            time.sleep(0.02)
            supervisor.poll_workers()
    return "the parent's result"
