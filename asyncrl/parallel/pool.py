"""A parallel map that starts processes only if the work takes long enough to amortize them."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

from asyncrl.errors import OptionError
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, worker_context
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.supervisor import Abort, Supervisor
from asyncrl.parallel.watchdog import call_with_stall_timeout

SPAWN_DELAY_SECONDS = 2.0  # about the time that a worker takes to import torch
_POLL_INTERVAL_SECONDS = 0.01
_ON_FAILURE = Abort("{name} {cause}")

type _Task = tuple[int, Any]  # an index and its item


class _TaskRequest(NamedTuple):
    """Workers request tasks, so that none is assigned to a worker that is still starting."""

    worker_index: int
    result: tuple[int, Any] | None  # of its previous task


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    process_count: int,
    timeout_seconds: float = math.inf,
) -> Generator[tuple[int, Result]]:
    """Yield each item's index and result, in completion order. Close the generator to stop.

    The calling process is one of the `process_count`.

    Raises:
        RunError: If a worker fails, or `function` sends no heartbeat for `timeout_seconds`.
    """
    tasks, results = deque(enumerate(items)), SimpleQueue[Any]()
    stop_event, worker_count = threading.Event(), min(process_count, len(items)) - 1
    arguments = function, worker_count, timeout_seconds, tasks, results, stop_event
    dispatcher = threading.Thread(target=_dispatch_tasks, args=arguments, daemon=True)
    dispatcher.start()
    try:
        for _ in items:
            if results.empty() and (task := _pop_task(tasks)):
                yield task[0], call_with_stall_timeout(partial(function, task[1]), timeout_seconds)
            elif isinstance(result := results.get(), Exception):
                raise result
            else:
                yield result
    finally:
        stop_event.set()
        dispatcher.join()


def _pop_task(tasks: deque[_Task]) -> _Task | None:
    with suppress(IndexError):
        return tasks.popleft()
    return None


def _dispatch_tasks(
    function: Callable,
    worker_count: int,
    timeout_seconds: float,
    tasks: deque[_Task],
    results: SimpleQueue,
    stop_event: threading.Event,
) -> None:
    def handle_message(message: object) -> None:
        if isinstance(message, _TaskRequest):
            if message.result:
                results.put(message.result)
            if task := _pop_task(tasks):
                pipes[message.worker_index][1].send(task)

    if worker_count < 1 or stop_event.wait(SPAWN_DELAY_SECONDS) or not tasks:
        return
    try:
        pickled, pipes = PickledCallable(function), [Pipe(False) for _ in range(worker_count)]
        with closing(
            Supervisor(handle_message, timeout_seconds, poll_interval_seconds=0)
        ) as supervisor:
            for index, (reader, _) in enumerate(pipes):
                supervisor.start_worker(
                    f"pool worker {index}", _run_worker, pickled, index, reader,
                    on_failure=_ON_FAILURE,
                )  # fmt: skip
            while not stop_event.wait(_POLL_INTERVAL_SECONDS):
                supervisor.poll_workers()
            supervisor.kill_workers()
    except OptionError:  # `function` cannot be pickled, so the calling process does all the work
        return
    except Exception as error:
        results.put(error)


def _run_worker(pickled: PickledCallable, worker_index: int, tasks: Connection) -> None:
    os.dup2(2, 1)  # an env's output must not corrupt the parent's stdout
    function, context = pickled.unpickle(), worker_context.get()
    context.send_message(_TaskRequest(worker_index, None))
    while True:
        while not tasks.poll(POLL_TIMEOUT_SECONDS):
            context.send_heartbeat()
        index, item = tasks.recv()
        context.send_message(_TaskRequest(worker_index, (index, function(item))))
