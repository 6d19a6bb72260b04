"""Records a video of one episode of a checkpoint's policy."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor
from asyncrl.envs.factory import MAZE_ENV_NAME, make_original_env
from asyncrl.envs.multi_agent.vec_env import MultiAgentVecEnv
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.envs.seeding import EVALUATION_STREAM, generate_seeds, to_int31_seeds
from asyncrl.envs.wrappers.action_masks import add_mask_to_info
from asyncrl.envs.wrappers.layers import is_vector_env
from asyncrl.envs.wrappers.normalization import RawRewards
from asyncrl.errors import OptionError, RunError
from asyncrl.evaluation.agent import Agent
from asyncrl.evaluation.episodes import deterministic_context, iterate_steps
from asyncrl.evaluation.opponents import Match
from asyncrl.evaluation.video_writer import validate_video_path, write_video
from asyncrl.parallel.failures import describe_exception
from asyncrl.parallel.heartbeat import worker_context
from asyncrl.parallel.watchdog import HeartbeatTimeoutError, call_with_stall_timeout
from asyncrl.spec import AGENT_REWARDS, DONE, FINAL_PREFIX

_MAX_VIDEO_SECONDS = 600
_SIMULATOR_FPS = 60  # of Atari and the maze, before frame skipping
_DEFAULT_FPS = 30


@dataclass(frozen=True)
class VideoResult:
    """The fields are the keys of `video` in `evaluate --json`."""

    path: str
    score: float  # the return of the recorded steps
    length: int  # in steps
    whole: bool  # false if the video ends before the episode


class Frame(NamedTuple):
    """The env's image after its reset or after a step."""

    image: np.ndarray  # [H, W, 3] uint8 RGB
    fps: float  # the env's real-time frame rate
    reward: float = 0.0
    is_last: bool = False


def record_video(
    checkpoint: Checkpoint,
    env: ResolvedEnv,
    path: str | Path,
    seed: int = 0,
    *,
    greedy: bool = False,
    max_steps: int | None = None,
    match: Match | None = None,
) -> VideoResult:
    """Write one episode to the MP4 or GIF `path`, up to `max_steps` or else ten minutes long."""
    path, seeds = validate_video_path(path), generate_seeds(seed, 1, EVALUATION_STREAM)
    result = VideoResult(str(path), 0.0, 0, False)

    def iterate_images(frames: Iterator[Frame]) -> Iterator[np.ndarray]:
        nonlocal result
        for length, frame in enumerate(frames):
            yield frame.image
            result = VideoResult(result.path, result.score + frame.reward, length, frame.is_last)
            worker_context.get().set_initialized(True)
            if frame.is_last or length >= (max_steps or _MAX_VIDEO_SECONDS * frame.fps):
                return

    if env.spec.teams:
        frames = _render_multi_agent_frames(checkpoint, env, seeds, greedy, match)
    elif checkpoint.config.env == MAZE_ENV_NAME:
        frames = _render_maze_frames(checkpoint, env, seeds, greedy)
    elif env.spec.atari:
        frames = _render_atari_frames(checkpoint, env, seeds, greedy)
    else:
        frames = _render_gymnasium_frames(checkpoint, env, seeds, greedy)

    def write_frames() -> None:
        worker_context.get().set_initialized(False)
        with deterministic_context(seeds[0]), closing(_wrap_os_errors(frames)) as wrapped_frames:
            first_frame = next(wrapped_frames)
            write_video(path, iterate_images(chain([first_frame], wrapped_frames)), first_frame.fps)

    call_with_stall_timeout(write_frames, checkpoint.config.stall_seconds)
    return result


def _wrap_os_errors(frames: Generator[Frame]) -> Generator[Frame]:
    """The writer would take an env's `OSError` for its own, or a broken pipe for ffmpeg's exit."""
    try:
        yield from frames
    except OSError as error:
        raise RunError(f"during the video, the env {describe_exception(error)}") from None


def _render_maze_frames(
    checkpoint: Checkpoint, env: ResolvedEnv, seeds: np.ndarray, greedy: bool
) -> Generator[Frame]:
    from asyncrl.envs.maze.minimap import Minimap  # Numba is slow to import

    fps, minimap = _SIMULATOR_FPS / env.spec.frames_per_step, Minimap()
    envs: Any
    with closing(env.backends["native"](1)) as envs:
        for index, step in enumerate(iterate_steps(restore_actor(checkpoint), envs, seeds, greedy)):
            reward, is_last = step["reward"].item(), bool(index and step["done_flags"] & DONE)
            if not is_last:  # after the autoreset, the state belongs to the next episode
                minimap.update(envs.states[0])
            observation = step[FINAL_PREFIX + "obs" if is_last else "obs"][0].numpy()
            yield Frame(minimap.render(observation, index, reward), fps, reward, is_last)


def _render_atari_frames(
    checkpoint: Checkpoint, env: ResolvedEnv, seeds: np.ndarray, greedy: bool
) -> Generator[Frame]:
    fps = _SIMULATOR_FPS / env.spec.frames_per_step
    make_envs: Any = env.backends["gymnasium"]
    with closing(make_envs(1, render=True)) as envs:
        for index, step in enumerate(iterate_steps(restore_actor(checkpoint), envs, seeds, greedy)):
            is_last = bool(index and step["done_flags"] & DONE)
            yield Frame(envs.screens[0], fps, step["reward"].item(), is_last)


def _render_gymnasium_frames(
    checkpoint: Checkpoint, env: ResolvedEnv, seeds: np.ndarray, greedy: bool
) -> Generator[Frame]:
    env_name, agent = checkpoint.config.env, Agent(checkpoint)
    reward, raw_reward, is_last = 0.0, 0.0, False
    with closing(make_original_env(env.make_original, "rgb_array")) as original_env:
        if is_vector_env(original_env):
            raise OptionError(f"cannot record {env_name}: it is a vector env")
        agent.restore_wrappers(original_env)
        raw_rewards = RawRewards([original_env], 1)
        masked_env = add_mask_to_info(original_env, env.spec)
        observation, info = masked_env.reset(seed=to_int31_seeds(seeds)[0])
        while True:
            yield _render_frame(original_env, env_name)._replace(reward=raw_reward, is_last=is_last)
            action = agent.act(observation, reward=reward, info=info, greedy=greedy)
            observation, reward, terminated, truncated, info = masked_env.step(action)
            reward, is_last = float(reward), bool(terminated or truncated)
            raw_reward = raw_rewards.pop().item() if env.spec.normalizes_reward else reward


def _render_multi_agent_frames(
    checkpoint: Checkpoint, env: ResolvedEnv, seeds: np.ndarray, greedy: bool, match: Match | None
) -> Generator[Frame]:
    """The reward is the mean over the evaluated run's agents."""
    env_name, actor = checkpoint.config.env, restore_actor(checkpoint)
    agent_mask = match.get_agent_mask(1)[0] if match else slice(None)
    final_frames: list[Frame] = []

    def render_before_autoreset() -> None:
        final_frames.append(_render_frame(original_env, env_name)._replace(is_last=True))

    original_env = make_original_env(env.make_original, "rgb_array")
    envs = MultiAgentVecEnv(env_name, lambda: original_env, env.spec, 1, render_before_autoreset)
    with closing(envs):
        actor = match.create_actor(actor, 1) if match else actor
        for step in iterate_steps(actor, envs, seeds, greedy):
            frame = final_frames[0] if final_frames else _render_frame(original_env, env_name)
            yield frame._replace(reward=step[AGENT_REWARDS][0, agent_mask].mean().item())


def _render_frame(env: Any, env_name: str) -> Frame:
    try:
        image = np.asarray(env.render())
    except NotImplementedError:
        image = np.empty(0)
    except HeartbeatTimeoutError:
        raise
    except Exception as error:  # a missing package, display or OpenGL each raise a different type
        reason = str(error).strip().partition("\n")[0]
        raise OptionError(f"cannot record {env_name}: {type(error).__name__}: {reason}") from None
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (3, 4):
        raise OptionError(f"cannot record {env_name}: its render() returns no RGB image")
    return Frame(image[..., :3], getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS)
