"""Prepares a training session: the env, the config, the initial state and the run directory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich.console import Console

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.artifacts.trust import GUARDED_OPTIONS, record_trusted_options
from asyncrl.envs.callables import describe_env_callable
from asyncrl.envs.factory import resolve_env_from_options
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError, RunError
from asyncrl.loggers.console import log_to_run
from asyncrl.loggers.notices import capture_notices
from asyncrl.loggers.summary import format_start_message
from asyncrl.models.validation import describe_cropping
from asyncrl.parallel.signals import SignalHandler
from asyncrl.runner.gpu_probe import GpuProbe
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.planning import plan_job
from asyncrl.runner.request import Request
from asyncrl.runner.resume import (
    describe_changes,
    get_auto_resolved_options,
    validate_env_description,
)
from asyncrl.runner.stop_conditions import STOP_CONDITIONS
from asyncrl.runner.unused_options import describe_unused_options
from asyncrl.utils.hardware import get_allowed_core_count
from asyncrl.utils.torch_setup import preserve_torch_state

log = logging.getLogger("asyncrl")


@dataclass(frozen=True)
class Session:
    """One call of `fit`. A run consists of one or more."""

    start: Checkpoint
    job: TrainingJob
    env: ResolvedEnv
    directory: RunDirectory
    console: Console


@contextmanager
def open_session(
    env: str | Callable[..., Any] | None, request: Request, signals: SignalHandler
) -> Iterator[Session]:
    """Validate all options, then lock the run directory and log to it until exit."""
    with ExitStack() as stack:
        stack.enter_context(preserve_torch_state())
        path, directory, resumed = request.options.get("run_dir"), None, None
        session_values = [request.options.get(name) for name in (*STOP_CONDITIONS, "seed")]
        description = describe_env_callable(env, session_values)
        if path and RunDirectory(path).contains_run:
            directory = stack.enter_context(RunDirectory(path).lock())
            request = request.resume(directory, resumed := directory.load())
            validate_env_description(description, resumed)
        if not request.options.get("env"):
            raise OptionError("specify an env, as in --env dmlab_like, or the --run-dir of a run")
        with signals.allow_forced_interrupt():
            resolved_env = resolve_env_from_options(request.options, env, stack)
        if resumed:
            resolved_env = resolved_env.with_stored_spec(resumed.spec)
        with capture_notices() as notices, signals.allow_forced_interrupt():
            core_count, probe = get_allowed_core_count(), GpuProbe(signals.check_interrupt)
            backend = resumed.config.backend if resumed else None
            job, unused_flags = plan_job(
                request.options, resolved_env, core_count, probe, request.adjustable, backend,
                request.inherited,
            )  # fmt: skip
        state = job.create_initial_state(resumed.learner if resumed else None)
        signals.check_interrupt()

        if directory is None:  # created last, so that invalid options leave no files
            directory = RunDirectory(path) if path else RunDirectory.create_unique(job.config.env)
            if stack.enter_context(directory.lock()).contains_run:
                raise RunError(f"another process has just created a run in {directory.path}")
        config = replace(job.config, run_dir=str(directory.path))
        auto_resolved = get_auto_resolved_options(config, request.options)
        start = Checkpoint(config, auto_resolved, job.spec, state, env_description=description)
        if resumed:
            start = _continue_checkpoint(start, resumed)
        console = stack.enter_context(log_to_run(directory.log_file, asdict(config)))
        log.info(format_start_message(config, resumed.steps if resumed else None, resolved_env))
        for notice in notices:
            log.debug("%s", notice)  # the terminal has shown it
        user_names = request.options.keys() - request.inherited
        for warning in [
            *describe_unused_options(config, unused_flags, user_names),
            *(describe_changes(resumed, start) if resumed else ()),
            *describe_cropping(config, job.spec),
        ]:
            log.warning("%s", warning)
        own_names = set(GUARDED_OPTIONS) - request.foreign - {"run_dir"}
        record_trusted_options(vars(config), own_names, directory.path)
        try:
            job = replace(job, config=config, first_step=start.steps)
            yield Session(start, job, resolved_env, directory, console)
        except Exception as error:
            log.debug("Failed: %s", error)
            raise


def _continue_checkpoint(start: Checkpoint, resumed: Checkpoint) -> Checkpoint:
    """Return `start` with everything that accumulates over a run's training sessions."""
    return replace(
        start,
        seconds=resumed.seconds,
        restarts=resumed.restarts,
        cost=resumed.cost,
        env_statistics=resumed.env_statistics,
        env_description=start.env_description or resumed.env_description,
    )
