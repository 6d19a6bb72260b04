"""Runs each `MetricsWriter` in its own process, so that its failure only causes a warning."""

import ctypes
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.sharedctypes import RawValue

from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.config import Config
from asyncrl.loggers.tensorboard_writer import TensorBoardWriter
from asyncrl.loggers.wandb_writer import WandbWriter
from asyncrl.loggers.writer import MetricsWriter, forward_metrics
from asyncrl.parallel.signals import SignalHandler
from asyncrl.parallel.supervisor import Supervisor, Warn
from asyncrl.utils.masking import SecretMasker
from asyncrl.utils.stopwatch import Stopwatch

_CLOSE_TIMEOUT_SECONDS = 20.0
_ON_FAILURE = Warn("metrics.jsonl is not affected")

log = logging.getLogger("asyncrl")


class WriterManager:
    def __init__(self, config: Config, first_step: int, directory: RunDirectory) -> None:
        factories: dict[str, Callable[[], MetricsWriter]] = {}
        if config.wandb:
            active_run = getattr(sys.modules.get("wandb"), "run", None)
            factories["wandb"] = partial(WandbWriter, config, active_run)
        if config.tensorboard:
            factories["TensorBoard"] = partial(TensorBoardWriter, directory.path, first_step)
        self._supervisor = Supervisor(_log_message, poll_interval_seconds=0)
        self._stop_flag = RawValue(ctypes.c_bool)
        start_offset, masker = directory.metrics_file.stat().st_size, SecretMasker(asdict(config))
        for name, make_writer in factories.items():
            self._supervisor.start_worker(
                name, forward_metrics, make_writer, directory.metrics_file, start_offset,
                directory.summary_file, self._stop_flag, masker, on_failure=_ON_FAILURE,
            )  # fmt: skip

    def poll_writers(self) -> None:
        self._supervisor.poll_workers()

    def close(self, signals: SignalHandler) -> None:
        self._stop_flag.value = True
        # The run is saved, so an interrupt loses nothing.
        with Stopwatch() as watch, suppress(KeyboardInterrupt), signals.allow_forced_interrupt():
            while self._supervisor.worker_names and watch.elapsed_seconds < _CLOSE_TIMEOUT_SECONDS:
                time.sleep(0.02)
                self.poll_writers()
        for name in self._supervisor.worker_names:
            log.warning("Stopped waiting for %s; %s", name, _ON_FAILURE.suffix)
        self._supervisor.close()


def _log_message(message: object) -> None:
    if isinstance(message, str):
        log.warning(message)
