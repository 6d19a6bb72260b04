"""Evaluates a checkpoint on episodes whose seeds training never uses."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor
from asyncrl.envs.factory import resolve_env_from_options
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.envs.seeding import EVALUATION_STREAM, generate_seeds
from asyncrl.errors import RunError, make_unknown_name_error
from asyncrl.evaluation.episodes import EpisodeResults, run_episodes
from asyncrl.evaluation.opponents import Match
from asyncrl.evaluation.video_recorder import VideoResult
from asyncrl.parallel.pool import parallel_map
from asyncrl.parallel.watchdog import call_with_stall_timeout
from asyncrl.protocols import Actor, EnvFactory
from asyncrl.utils.gpu import select_device

MAX_EPISODE_STEPS = 100_000  # nearly four times Atari's time limit
_PROGRESS_INTERVAL_SECONDS = 30
_MAX_GPU_PROCESSES = 8  # each has a CUDA context in GPU memory
_MAX_BATCH_SIZES = {"cuda": 4096}
_MIN_BATCH_SIZES = {"cuda": 4096, "native": 32}  # their steps cost less than a forward pass

log = logging.getLogger("asyncrl")


@dataclass(frozen=True)
class EvaluationResult:
    """The fields are the keys of `evaluate --json`."""

    episodes: int
    return_mean: float
    return_std: float
    return_ci95: tuple[float, float] | None  # of the mean; None for a single episode
    length_mean: float
    episodes_cut: int  # truncated by `max_steps`; their partial returns are included
    steps: int  # the checkpoint's training steps
    backend: str
    device: str  # of the network
    returns: list[float]
    team_returns: dict[str, float]  # mean per team, for a multi-agent env without an opponent
    outcomes: dict[str, int]  # wins, draws and losses against an opponent
    video: VideoResult | None = None


def evaluate_checkpoint(
    checkpoint: Checkpoint,
    env: ResolvedEnv,
    episode_count: int,
    seed: int = 0,
    *,
    backend: str = "auto",
    device: str = "cpu",
    greedy: bool = False,
    max_steps: int | None = None,
    process_count: int = 1,
    match: Match | None = None,
) -> EvaluationResult:
    """Run `episode_count` episodes, against the opponent in `match` if there is one.

    The network runs on `device`, or on the GPU if the envs do. The result depends on `seed`,
    `backend` and `device`, but not on `process_count`.

    Raises:
        RunError: If `max_steps` is None and an episode reaches `MAX_EPISODE_STEPS`, or an env
            blocks for the checkpoint's `stall_seconds`.
    """
    backend = env.select_backend(backend, allow_cuda="cuda" in (backend, device))
    if envs_on_device := backend == "cuda":
        device, process_count = "cuda", 1
    elif device == "cuda":
        process_count = min(process_count, _MAX_GPU_PROCESSES)
    make_envs = env.get_frozen_backend(backend, checkpoint.env_statistics)
    runner = _EpisodeRunner(checkpoint, make_envs, device, envs_on_device, greedy, max_steps, match)
    env_multiple = len(match.spec.sides) if match else env.env_multiple
    seed_batches = _generate_seed_batches(seed, episode_count, backend, env_multiple)
    if backend == "gymnasium" and checkpoint.config.envs == env_multiple:
        seeds = np.concatenate(seed_batches).reshape(-1, env_multiple)
        run_all = partial(_run_on_one_instance, runner, list(seeds), episode_count)
        episodes = call_with_stall_timeout(run_all, checkpoint.config.stall_seconds)  # one thread
    else:
        episodes = _run_batches(runner, seed_batches, episode_count, process_count)
    returns, outcomes = episodes.returns, dict[str, int]()
    if match:
        returns, outcomes = match.compute_results(episodes.agent_returns)
    mean, half_width = float(returns.mean()), compute_ci_half_width(returns)
    return EvaluationResult(
        episodes=episode_count,
        return_mean=mean,
        return_std=float(returns.std()),
        return_ci95=None if half_width is None else (mean - half_width, mean + half_width),
        length_mean=float(episodes.lengths.mean()),
        episodes_cut=int((~episodes.is_complete).sum()),
        steps=checkpoint.steps,
        backend=backend,
        device=device,
        returns=returns.tolist(),
        team_returns={} if match else env.spec.compute_team_means(episodes.agent_returns.mean(0)),
        outcomes=outcomes,
    )


def select_backend_and_device(
    env: ResolvedEnv, backend: str, device: str, episode_count: int
) -> tuple[str, str]:
    """Validate `backend` and `device`, and resolve `auto` for an evaluation that may use the GPU.

    The device `auto` is a GPU for CUDA envs and for images. For other networks, a step's transfers
    take longer than its forward pass on a CPU.
    """
    if device not in (devices := ["auto", "cpu", "cuda"]):
        raise make_unknown_name_error("device", device, devices)
    prefers_cuda_envs = backend == "cuda" or (
        backend == "auto" and env.is_cuda_efficient(episode_count)
    )
    uses_gpu = prefers_cuda_envs or device == "cuda" or env.spec.has_images
    device = select_device(device) if uses_gpu else "cpu"
    return env.select_backend(backend, prefers_cuda_envs and device == "cuda"), device


def resolve_checkpoint_env(
    checkpoint: Checkpoint, env: str | Callable[..., Any] | None = None
) -> ResolvedEnv:
    """Resolve the env that `checkpoint` was trained on, or `env` if that is not importable."""
    resolve = partial(resolve_env_from_options, vars(checkpoint.config), env)
    resolved_env = call_with_stall_timeout(resolve, checkpoint.config.stall_seconds)
    return resolved_env.with_stored_spec(checkpoint.spec)


def compute_ci_half_width(values: np.ndarray) -> float | None:
    """Return the half-width of Student's 95% interval for the mean, or None for a single value."""
    if (degrees_of_freedom := len(values) - 1) < 1:
        return None
    # With t = sqrt(degrees_of_freedom) * tan(angle), the angle's density is a power of its cosine.
    angles = np.linspace(0, np.pi / 2, 50_000)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1)
    critical_angle = np.interp(0.95, density.cumsum() / density.sum(), angles[1:])
    critical_t = degrees_of_freedom**0.5 * np.tan(critical_angle)
    return float(critical_t * values.std(ddof=1) / len(values) ** 0.5)


@dataclass(frozen=True)
class _EpisodeRunner:
    """A picklable callable that runs a batch of seeds, with the same results in any process."""

    checkpoint: Checkpoint
    make_envs: EnvFactory
    device: str
    envs_on_device: bool
    greedy: bool
    max_steps: int | None
    match: Match | None
    closes_envs: bool = True

    @cached_property
    def _actor(self) -> Actor:
        return restore_actor(self.checkpoint, self.device)

    def __reduce__(self) -> tuple[type, tuple]:
        """Exclude the cached actor from the pickle."""
        return _EpisodeRunner, tuple(getattr(self, field.name) for field in fields(self))

    def __call__(self, seeds: np.ndarray) -> EpisodeResults:
        limit = self.max_steps or MAX_EPISODE_STEPS
        actor = self.match.create_actor(self._actor, len(seeds)) if self.match else self._actor
        episodes = run_episodes(
            actor, self.make_envs, seeds, self.greedy, limit, self.envs_on_device, self.closes_envs
        )
        if self.max_steps is None and not episodes.is_complete.all():
            raise RunError(f"an episode did not end in {limit:,} steps; set --max-steps")
        return episodes


def _generate_seed_batches(
    seed: int, episode_count: int, backend: str, env_multiple: int
) -> list[np.ndarray]:
    """Return at least `episode_count` seeds, in batches whose sizes `env_multiple` divides."""
    # The square root balances the batch size for inference against the batch count for processes.
    batch_size = max(math.isqrt(episode_count), _MIN_BATCH_SIZES.get(backend, 1))
    batch_size = min(batch_size, _MAX_BATCH_SIZES.get(backend, 64))
    row_count = math.ceil(episode_count / env_multiple)
    seeds = generate_seeds(seed, row_count * env_multiple, EVALUATION_STREAM).reshape(row_count, -1)
    batch_count = min(math.ceil(episode_count / batch_size), row_count)
    return [rows.ravel() for rows in np.array_split(seeds, batch_count)]


def _run_on_one_instance(
    runner: _EpisodeRunner, seed_batches: list[np.ndarray], episode_count: int
) -> EpisodeResults:
    """A run with one env may have one that binds a fixed port, or is slow to create."""
    with ExitStack() as stack:
        make_envs = cache(lambda count: stack.enter_context(closing(runner.make_envs(count))))
        reusing_runner = replace(runner, make_envs=make_envs, closes_envs=False)
        return _run_batches(reusing_runner, seed_batches, episode_count, process_count=1)


def _run_batches(
    runner: _EpisodeRunner, seed_batches: list[np.ndarray], episode_count: int, process_count: int
) -> EpisodeResults:
    """Return the first `episode_count` episodes in seed order, and log the progress meanwhile."""
    batches, finished_count, stop_event = {}, 0, threading.Event()

    def log_progress() -> None:  # in a thread, so that it also reports while an env blocks
        while not stop_event.wait(_PROGRESS_INTERVAL_SECONDS):
            hint = "" if finished_count or runner.max_steps else "; --max-steps truncates long ones"
            log.warning(f"Finished {finished_count:,} of {episode_count:,} episodes so far{hint}.")

    threading.Thread(target=log_progress, daemon=True).start()
    timeout_seconds = runner.checkpoint.config.stall_seconds
    try:
        with closing(parallel_map(runner, seed_batches, process_count, timeout_seconds)) as results:
            for index, batch in results:
                batches[index] = batch
                finished_count += len(batch.returns)
    finally:
        stop_event.set()
    columns = zip(*(batches[index] for index in sorted(batches)), strict=True)
    return EpisodeResults(*(np.concatenate(column)[:episode_count] for column in columns))
