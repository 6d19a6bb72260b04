"""The Python API of `asyncrl evaluate`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.artifacts.trust import require_trusted_env
from asyncrl.errors import OptionError
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.evaluator import (
    EvaluationResult,
    evaluate_checkpoint,
    resolve_checkpoint_env,
    select_backend_and_device,
)
from asyncrl.evaluation.opponents import Match
from asyncrl.evaluation.video_recorder import record_video
from asyncrl.options import MAX_VALUES, validate_limit, validate_options
from asyncrl.runner.gpu_probe import GpuProbe, GpuSharing
from asyncrl.utils.hardware import get_allowed_core_count
from asyncrl.utils.torch_setup import preserve_torch_state

log = logging.getLogger("asyncrl")


@preserve_torch_state()
def evaluate(
    run_dir: str | Path,
    episodes: int = 100,
    *,
    checkpoint: str = "latest",
    backend: str = "auto",
    device: str = "auto",
    greedy: bool = False,
    seed: int = 0,
    max_steps: int | None = None,
    workers: int | None = None,
    video: str | Path | None = None,
    member: int | None = None,
    opponent: str | Path | None = None,
    env: str | Callable[..., Any] | None = None,
    stall_seconds: float | None = None,
    trust_code: bool = False,
) -> EvaluationResult:
    """Evaluate the agent in `run_dir`, and optionally record a video.

    The parameters are the flags of `asyncrl evaluate`. In addition, `env` replaces the run's env.
    It receives the run's `env_kwargs`, except those that it binds as a `functools.partial`.
    """
    for flag, count in {"episodes": episodes, "max-steps": max_steps, "workers": workers}.items():
        if count is not None and count < 1:
            raise OptionError(f"--{flag} must be positive, not {count}")
    validate_limit("--episodes", episodes, MAX_VALUES["eval_episodes"])
    validate_options({"seed": seed, "workers": workers})
    overrides = {} if stall_seconds is None else validate_options({"stall_seconds": stall_seconds})
    loaded = load_checkpoint(run_dir, checkpoint, member, trust_code)
    if not trust_code:
        require_trusted_env(loaded, run_dir, env)
    loaded = replace(loaded, config=replace(loaded.config, **overrides))
    match = None if opponent is None else Match.from_opponent(str(opponent), loaded, trust_code)
    resolved_env = resolve_checkpoint_env(loaded, env)
    process_count = workers or get_allowed_core_count()
    backend, device = select_backend_and_device(resolved_env, backend, device, episodes)
    probe = GpuProbe(check_interrupt=lambda: None)
    if backend == "cuda" and (problem := probe.diagnose_cuda_envs(loaded.config, resolved_env)):
        log.warning("Using the native backend: %s", problem)
        backend = "native"
    uses_gpu_workers = device == "cuda" and backend != "cuda" and process_count > 1
    if uses_gpu_workers and probe.sharing is GpuSharing.NO_CONTEXT:
        log.warning("Using --workers 1: %s", probe.sharing)
        process_count = 1
    options: Any = {"seed": seed, "greedy": greedy, "max_steps": max_steps, "match": match}
    # Record first, so that an invalid path or an env that cannot render fails early.
    video_result = None if video is None else record_video(loaded, resolved_env, video, **options)
    options |= {"backend": backend, "device": device, "process_count": process_count}
    result = evaluate_checkpoint(loaded, resolved_env, episodes, **options)
    return replace(result, video=video_result)
