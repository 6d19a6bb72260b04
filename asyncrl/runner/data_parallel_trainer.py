"""The trainer that runs a `LocalTrainer` in each of several workers, and none in the root process.

An env therefore cannot crash the run. Rank 0 writes a snapshot after each training interval. When a
worker fails, the others pause, and all resume from that snapshot with the restarted worker. The
other workers' envs and episodes continue.
"""

import multiprocessing
import select
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from asyncrl.learner.episode_stats import EpisodeStats
from asyncrl.learner.learner import Progress
from asyncrl.parallel.all_reduce import Rendezvous, SharedMemoryRendezvous
from asyncrl.parallel.heartbeat import POLL_TIMEOUT_SECONDS, worker_context
from asyncrl.parallel.snapshots import SnapshotBuffers, SnapshotHandle
from asyncrl.parallel.supervisor import Abort, FailurePolicy, Restart, Supervisor
from asyncrl.protocols import LearnerState, ProcessGroup
from asyncrl.runner.local_trainer import LocalTrainer

type TrainerFactory = Callable[
    [LearnerState, ProcessGroup, Supervisor, int], AbstractContextManager[LocalTrainer]
]

_PAUSE = "pause"  # a command, and its acknowledgement
_FINAL_REPORT_TIMEOUT_SECONDS = 2.0  # how long a stop waits for the current batch


class _TrainCommand(NamedTuple):
    seconds: float
    buffer_index: int  # for the snapshot that follows


class _Report(NamedTuple):
    progress: Progress
    snapshot: SnapshotHandle


class DataParallelTrainer:
    """Directs one worker per rank of `rendezvous`, each running `create_trainer`'s trainer."""

    def __init__(
        self,
        create_trainer: TrainerFactory,
        state: LearnerState,
        supervisor: Supervisor,
        rendezvous: Rendezvous,
    ) -> None:
        self._create_trainer, self._supervisor = create_trainer, supervisor
        self._rendezvous, self._snapshots = rendezvous, SnapshotBuffers()
        # Both processes keep both ends open, so that only the supervisor observes a failure.
        self._pipes: dict[int, tuple[Connection, Connection]] = {}
        self._pausing_ranks: set[int] = set()
        self._attempts = count(1)
        progress = Progress(state["steps"], EpisodeStats.from_state(state))
        self._report = _Report(progress, self._snapshots.write(state, buffer_index=0))
        for rank in range(rendezvous.world_size):
            self._start_worker(rank)
        self._resume_from_snapshot()

    def train_for(self, seconds: float) -> None:
        try:
            while not self._try_train_for(seconds):
                self._resume_from_snapshot()
                seconds /= 4  # frequent crashes would otherwise prevent every snapshot
        except KeyboardInterrupt:
            connection = self._pipes[0][0]
            connection.send(_PAUSE)
            reply = connection.recv() if connection.poll(_FINAL_REPORT_TIMEOUT_SECONDS) else None
            if isinstance(reply, _Report):
                self._report = reply
            raise

    def get_progress(self) -> Progress:
        return self._report.progress

    def get_state(self) -> LearnerState:
        """Return the state that matches `get_progress`."""
        return self._snapshots.read(self._report.snapshot)

    def _try_train_for(self, seconds: float) -> bool:
        """Return False if a worker was restarted before the interval ended."""
        connection = self._pipes[0][0]
        connection.send(_TrainCommand(seconds, 1 - self._report.snapshot.buffer_index))
        while True:
            self._supervisor.poll_workers()
            if self._pausing_ranks:
                return False
            if connection.poll(POLL_TIMEOUT_SECONDS):
                self._report = connection.recv()
                return True

    def _resume_from_snapshot(self) -> None:
        for rank in self._pipes.keys() - self._pausing_ranks:
            self._request_pause(rank)
        while self._pausing_ranks:
            for rank in list(self._pausing_ranks):
                if (connection := self._pipes[rank][0]).poll() and connection.recv() == _PAUSE:
                    self._pausing_ranks.remove(rank)
            time.sleep(0.005)
            self._supervisor.poll_workers()
        self._rendezvous.reset()
        for connection, _ in self._pipes.values():
            connection.send(self._report.snapshot)

    def _request_pause(self, rank: int) -> None:
        self._pipes[rank][0].send(_PAUSE)
        self._pausing_ranks.add(rank)

    def _start_worker(self, rank: int) -> None:
        attempt = next(self._attempts) if rank in self._pipes else 0
        policy: FailurePolicy
        if isinstance(self._rendezvous, SharedMemoryRendezvous):
            name, policy = f"worker {rank}", Restart(partial(self._start_worker, rank))
        else:  # a `torch.distributed` group cannot accept a new process
            name = f"learner {rank}"
            policy = Abort("the run cannot continue without {name}, which {cause}")
        self._pipes[rank] = multiprocessing.Pipe()
        self._supervisor.start_worker(
            name, _run_worker, self._create_trainer, rank, attempt, self._rendezvous,
            self._snapshots, self._report.snapshot, self._pipes[rank],
            self._supervisor.timeout_seconds, on_failure=policy,
        )  # fmt: skip
        self._request_pause(rank)


def _run_worker(
    create_trainer: TrainerFactory,
    rank: int,
    attempt: int,
    rendezvous: Rendezvous,
    snapshots: SnapshotBuffers,
    start: SnapshotHandle,
    pipe: tuple[Connection, Connection],
    timeout_seconds: float,
) -> None:
    connection, commands = pipe[1], _CommandReceiver(pipe[1])
    peers = rendezvous.join(rank, commands.check_interrupt)
    with (
        closing(Supervisor.from_worker_context(timeout_seconds)) as supervisor,
        create_trainer(snapshots.read(start), peers, supervisor, attempt) as trainer,
    ):
        while True:
            with suppress(_CommandInterrupt):
                match command := commands.receive():
                    case _TrainCommand(seconds, buffer_index):
                        trainer.train_for(seconds, commands.is_pending)
                        snapshot = snapshots.write(trainer.get_state(), buffer_index)
                        connection.send(_Report(trainer.get_progress(), snapshot))
                    case SnapshotHandle():
                        trainer.load_state(snapshots.read(command))
                        worker_context.get().set_initialized(True)
                        while rank:  # the all-reduces keep the other ranks in step with rank 0
                            trainer.learner.run_iteration(trainer.sampler)
                    case _:
                        connection.send(_PAUSE)


class _CommandInterrupt(Exception):  # noqa: N818 (not an error)
    """A command arrived while the worker was waiting in an all-reduce."""


class _CommandReceiver:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._poller = connection, select.poll()
        self._poller.register(connection, select.POLLIN)

    def is_pending(self) -> bool:
        return bool(self._poller.poll(0))

    def check_interrupt(self) -> None:
        if self.is_pending():
            raise _CommandInterrupt

    def receive(self) -> Any:
        while not self._poller.poll(POLL_TIMEOUT_SECONDS * 1000):
            worker_context.get().send_heartbeat()
        return self._connection.recv()
