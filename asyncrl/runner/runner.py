"""The outer training loop: train for an interval, record metrics, save checkpoints, stop."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.artifacts.curves import preload_matplotlib, write_run_curve
from asyncrl.artifacts.metrics_file import MetricsRecord
from asyncrl.artifacts.run_directory import RunWriter, compute_score
from asyncrl.errors import RunError
from asyncrl.loggers.dashboard import Dashboard
from asyncrl.loggers.metrics import InfoMetrics, ThroughputMeter
from asyncrl.loggers.resource_usage import ResourceMonitor
from asyncrl.loggers.summary import Run, format_end_message
from asyncrl.loggers.writer_manager import WriterManager
from asyncrl.parallel.failures import RestartLimiter
from asyncrl.parallel.heartbeat import InfoSums, WorkerFailure
from asyncrl.parallel.signals import SignalHandler
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.evaluation_scheduler import EvaluationScheduler
from asyncrl.runner.factory import create_trainer
from asyncrl.runner.session import Session
from asyncrl.runner.stop_conditions import get_met_stop_conditions
from asyncrl.utils.files import write_atomically

type MetricsCallback = Callable[[MetricsRecord], object]

_LOG_INTERVAL_SECONDS = 2.0

log = logging.getLogger("asyncrl")


class Runner:
    """Runs in the root process, which supervises all others and alone writes the run directory."""

    def __init__(
        self, session: Session, signals: SignalHandler, callback: MetricsCallback | None
    ) -> None:
        self._session, self._signals, self._callback = session, signals, callback
        self._start, self._config = session.start, session.start.config
        self._restarts, self._info_metrics = RestartLimiter(self._config.rollout), InfoMetrics()
        self._supervisor = Supervisor(
            self._handle_message, self._config.stall_seconds, signals.check_interrupt
        )
        self._supervisor.env_statistics.update(self._start.env_statistics)
        self._run_writer = RunWriter(session.directory)
        self._last_record: MetricsRecord = {}

    def run(self) -> Run:
        with ExitStack() as outputs, ExitStack() as workers:  # the workers stop first
            self._start_components(workers, outputs)
            try:
                with self._signals.allow_forced_interrupt():
                    stopped_by = self._train()
            except KeyboardInterrupt:
                stopped_by = "interrupt"
            except BaseException:
                with suppress(RunError):  # save the progress without masking the cause
                    self._write_final_state()
                raise
            record, checkpoint = self._write_final_state()
            if record:
                self._publish_record(record)
            run = Run.from_checkpoint(checkpoint, stopped_by)
            write_atomically(self._session.directory.summary_file, run.to_json().encode())
        log.info(format_end_message(run))
        return run

    def _train(self) -> str:
        """Return the stop condition that ended training."""
        config, meter = self._config, self._meter
        next_record_time, next_checkpoint_time = 0.0, config.checkpoint_seconds
        while not (met_conditions := self._get_met_stop_conditions()):
            deadline = min(next_record_time, next_checkpoint_time, config.seconds or math.inf)
            self._trainer.train_for(deadline - meter.elapsed_seconds)
            if self._get_met_stop_conditions():
                continue
            now = meter.elapsed_seconds
            record = self._create_record() | self._evaluations.poll(now, self._create_checkpoint)
            should_save = now >= next_checkpoint_time
            self._run_writer.write(record, self._create_checkpoint() if should_save else None)
            if self._publish_record(record):
                return "callback"
            next_record_time = now + _LOG_INTERVAL_SECONDS
            if should_save:
                next_checkpoint_time = meter.elapsed_seconds + config.checkpoint_seconds
        return met_conditions[0]

    def _start_components(self, workers: ExitStack, outputs: ExitStack) -> None:
        session, start, config = self._session, self._start, self._config
        gpu_count = config.learners if config.device == "cuda" else 0
        self._resources = ResourceMonitor(start.cost, gpu_count, config.energy)
        workers.callback(self._resources.close)
        self._evaluations = workers.enter_context(closing(EvaluationScheduler(config, session.env)))
        with self._signals.allow_forced_interrupt(), ThreadPoolExecutor(1) as pool:
            pool.submit(preload_matplotlib)  # while this process waits for its workers to start
            trainer = create_trainer(session.job, start.learner, self._supervisor)
            self._trainer = workers.enter_context(trainer)
        session.directory.reset_to(start)
        outputs.callback(self._write_curve)
        self._writers = WriterManager(config, start.steps, session.directory)
        outputs.callback(self._writers.close, self._signals)
        title = f"{config.algo} on {config.env}"
        self._dashboard = Dashboard(title, config, session.console, start.steps, start.seconds)
        workers.callback(self._dashboard.close)
        progress = self._trainer.get_progress()
        self._meter = ThroughputMeter(progress, start.spec.frames_per_step, start.seconds)
        workers.callback(self._meter.close)

    def _handle_message(self, message: object) -> None:
        if isinstance(message, WorkerFailure):
            has_started = hasattr(self, "_trainer")
            steps = self._trainer.get_progress().steps if has_started else self._start.steps
            self._restarts.record_failure(message, steps)
        elif isinstance(message, InfoSums):  # an algorithm's worker may also send `WorkerFinished`
            self._info_metrics.add_sums(message)

    def _get_met_stop_conditions(self) -> list[str]:
        progress, seconds = self._trainer.get_progress(), self._meter.elapsed_seconds
        returns = progress.episodes.recent_returns
        return get_met_stop_conditions(self._config, progress.steps, returns, seconds)

    def _create_record(self) -> MetricsRecord:
        """Also keep the current state for best.pt, if this record has the highest return."""
        progress = self._trainer.get_progress()
        self._last_record = self._meter.create_record(progress)
        score = compute_score(self._config, progress.steps, progress.episodes.recent_returns)
        self._run_writer.update_best(score, self._create_checkpoint)
        restarts = {"restarts": self._start.restarts + self._restarts.restart_count}
        return self._last_record | restarts | self._info_metrics.pop_means()

    def _create_checkpoint(self) -> Checkpoint:
        """Return the state as of the last record."""
        return replace(
            self._start,
            learner=self._trainer.get_state(),
            seconds=self._last_record["seconds"],
            restarts=self._start.restarts + self._restarts.restart_count,
            cost=self._resources.get_totals(),
            env_statistics=dict(self._supervisor.env_statistics),
        )

    def _publish_record(self, record: MetricsRecord) -> bool:
        """Return True if the callback requests a stop."""
        self._dashboard.update(record)
        self._writers.poll_writers()
        result = self._callback(dict(record)) if self._callback else None
        return result is True or result is np.True_

    def _write_final_state(self) -> tuple[MetricsRecord | None, Checkpoint]:
        self._supervisor.drain_messages()
        has_new_steps = self._last_record.get("steps") != self._trainer.get_progress().steps
        record = self._create_record() if has_new_steps else None
        self._resources.sample_memory()
        checkpoint = self._create_checkpoint()
        self._run_writer.write(record, checkpoint, is_final=True)
        return record, checkpoint

    def _write_curve(self) -> None:
        try:
            write_run_curve(self._session.directory.path)
        except RunError as error:  # the run is saved, or has a more important error to report
            log.warning("%s", error)
