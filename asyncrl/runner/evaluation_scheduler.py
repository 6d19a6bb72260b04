"""Evaluates the agent during training, in a process that the run never waits for."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from asyncrl.artifacts.checkpoint import Checkpoint, select_member
from asyncrl.artifacts.metrics_file import MetricsRecord
from asyncrl.config import Config
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError, RunError
from asyncrl.evaluation.evaluator import MAX_EPISODE_STEPS, evaluate_checkpoint
from asyncrl.evaluation.opponents import RANDOM_OPPONENT, Match
from asyncrl.evaluation.video_recorder import record_video
from asyncrl.parallel.heartbeat import worker_context
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.process import WorkerFinished
from asyncrl.parallel.supervisor import Supervisor, Warn

_MAX_VIDEO_STEPS = 1000

log = logging.getLogger("asyncrl")


class EvaluationScheduler:
    def __init__(self, config: Config, env: ResolvedEnv) -> None:
        self._interval_seconds = self._next_start_seconds = config.eval_seconds or 0
        self._evaluate = PickledCallable(partial(_evaluate, env)) if config.eval_seconds else None
        self._records_video = config.eval_video
        self._supervisor = Supervisor(
            self._handle_message, config.stall_seconds, poll_interval_seconds=0
        )

    def poll(self, seconds: float, create_checkpoint: Callable[[], Checkpoint]) -> MetricsRecord:
        """Start an evaluation if one is due at `seconds`; return the metrics of a finished one."""
        self._metrics: MetricsRecord = {}
        self._supervisor.poll_workers()
        is_due = not self._supervisor.worker_names and seconds >= self._next_start_seconds
        if self._evaluate and is_due:
            self._next_start_seconds = seconds + self._interval_seconds
            checkpoint = select_member(create_checkpoint())
            get_checkpoint = PickledCallable(lambda: checkpoint)  # so that starting does not block
            self._supervisor.start_worker(
                "An evaluation", self._evaluate, get_checkpoint, self._records_video,
                on_failure=Warn("training continues"),
            )  # fmt: skip
        return self._metrics

    def close(self) -> None:
        self._supervisor.close()

    def _handle_message(self, message: WorkerFinished) -> None:
        self._metrics, video_error = message.result
        if video_error:
            self._records_video = False
            log.warning("No videos: %s", video_error)


def _evaluate(
    env: ResolvedEnv, get_checkpoint: Callable[[], Checkpoint], records_video: bool
) -> tuple[MetricsRecord, str | None]:
    log.disabled = True  # progress messages would disrupt the dashboard
    worker_context.set(replace(worker_context.get(), send_message=lambda _: None))  # drops `info`
    checkpoint = get_checkpoint()
    config, video_error = checkpoint.config, None
    match = Match.from_opponent(RANDOM_OPPONENT, checkpoint) if config.self_play else None
    result = evaluate_checkpoint(
        checkpoint, env, config.eval_episodes, config.seed, max_steps=MAX_EPISODE_STEPS, match=match
    )
    metrics: MetricsRecord = {"steps": checkpoint.steps, "return_mean": result.return_mean}
    metrics |= dict(zip(["return_low", "return_high"], result.return_ci95 or (), strict=False))
    metrics["length_mean"] = result.length_mean
    if records_video:  # TensorBoard does not display MP4
        suffix = "mp4" if find_spec("imageio_ffmpeg") and not config.tensorboard else "gif"
        name = f"videos/step-{checkpoint.steps:013d}.{suffix}"
        try:
            path = Path(str(config.run_dir), name)
            record_video(
                checkpoint, env, path, config.seed, max_steps=_MAX_VIDEO_STEPS, match=match
            )
            metrics["video"] = name
        except (OptionError, RunError) as error:  # the episodes' metrics are still valid
            video_error = str(error)
    return {f"eval/{key}": value for key, value in metrics.items()}, video_error
