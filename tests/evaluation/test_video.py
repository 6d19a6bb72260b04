"""Videos contain the episode's frames at the env's frame rate, and are written atomically."""

import sys
import tracemalloc
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from toy_envs import CounterEnv
from toy_runs import train_run

import asyncrl
from asyncrl.envs import maze
from asyncrl.envs.factory import resolve_env
from asyncrl.envs.maze.grid import CELL_SIZE
from asyncrl.envs.maze.minimap import Minimap
from asyncrl.evaluation import video_recorder
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.atari_actor import ScreenStack
from asyncrl.evaluation.video_writer import write_video
from asyncrl.models.actor_critic import PolicyActor
from asyncrl.results.evaluation import evaluate


class RenderingEnv(CounterEnv):
    """Renders an image with an odd width and height, whose red channel grows with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def render(self):
        return np.full((33, 401, 3), [20 * self.count[0], 0, 200], np.uint8)


def read_video(path):
    """Return the [T, H, W, 3] frames, and their total duration in seconds."""
    if path.endswith(".gif"):
        with Image.open(path) as gif:
            pairs = [(f.convert("RGB"), f.info["duration"]) for f in ImageSequence.Iterator(gif)]
        frames, durations_ms = zip(*pairs, strict=True)
        return np.array(frames), sum(durations_ms) / 1000
    metadata, *frames = imageio_ffmpeg.read_frames(path)
    shape = len(frames), *reversed(metadata["size"]), 3
    return np.frombuffer(b"".join(frames), np.uint8).reshape(shape), len(frames) / metadata["fps"]


def record_gif(env, **options):
    checkpoint = load_checkpoint("run", "latest")
    resolved_env = resolve_env(env, checkpoint.config.env_kwargs)
    return video_recorder.record_video(checkpoint, resolved_env, "a.gif", **options)


def has_color(image):
    return np.ptp(image, axis=2).max() > 100


@pytest.mark.parametrize("path", ["a.gif", "-new: directory/a.MP4"])
def test_video_contains_every_frame_at_env_frame_rate(path):
    video = evaluate(train_run(CounterEnv), 1, env=lambda: RenderingEnv(11), video=path).video
    assert (video.path, video.length, video.score, video.whole) == (path, 11, 11, True)
    frames, seconds = read_video(str(Path(path).absolute()))
    assert seconds == pytest.approx(12 / 15)
    np.testing.assert_allclose(frames[:, 9, 9], [[20 * i, 0, 200] for i in range(12)], atol=5)


def test_high_fps_gif_drops_frames_but_keeps_duration_and_last_frame():
    images = (np.full((2, 400, 3), level, np.uint8) for level in range(251))
    write_video(Path("a.gif"), images, fps=125)
    frames, seconds = read_video("a.gif")
    assert seconds == pytest.approx(2, abs=0.04)
    assert (len(frames) <= 101, frames[-1].max()) == (True, 250)


def test_gif_is_streamed_to_disk():
    noise = np.random.default_rng(0).integers(256, size=(60, 100, 400, 3), dtype=np.uint8)
    sizes = {}

    def iterate_images():
        yield noise[0]
        tracemalloc.start()
        yield from noise
        sizes["memory"] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        sizes["file"] = next(Path().glob(".partial*")).stat().st_size

    write_video(Path("a.gif"), iterate_images(), fps=10)
    assert sizes["file"] > 2e6 > 2 * sizes["memory"]


def test_write_video_failure_preserves_existing_file(monkeypatch):
    Path("a.mp4").write_text("existing")
    Path("ffmpeg").write_text("#!/bin/sh\ncat > /dev/null; echo No space left >&2; exit 1")
    Path("ffmpeg").chmod(0o755)
    image = np.zeros((8, 8, 3), np.uint8)

    def iterate_until_interrupt():
        yield image
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(Path("a.mp4"), iterate_until_interrupt(), fps=10)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "./ffmpeg")
    with pytest.raises(asyncrl.RunError, match="No space"):
        write_video(Path("a.mp4"), iter([image]), fps=10)
    assert sorted(path.name for path in Path().iterdir()) == ["a.mp4", "ffmpeg"]
    assert Path("a.mp4").read_text() == "existing"


def test_evaluate_rejects_invalid_video_before_first_step(monkeypatch):
    train_run(CounterEnv)
    monkeypatch.delattr(CounterEnv, "step")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    messages = {"a.gif": "no RGB image", "a.avi": "end in .mp4 or .gif", "a.mp4": r"\[video\]"}
    for path, message in messages.items():
        with pytest.raises(asyncrl.OptionError, match=message):
            evaluate("run", env=CounterEnv, video=path)
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("path", "error"), [("a.gif", ConnectionResetError), ("a.mp4", BrokenPipeError)]
)
def test_env_os_error_is_not_reported_as_write_error(path, error):
    class DisconnectingEnv(RenderingEnv):
        def step(self, action):
            raise error("the simulator closed")

    message = f"(?s)^during the video, the env raised.*{error.__name__}: the simulator closed$"
    with pytest.raises(asyncrl.RunError, match=message):
        evaluate(train_run(CounterEnv), 1, env=DisconnectingEnv, video=path)
    assert not Path(path).exists()


def test_video_score_is_raw_return_of_normalized_env():
    def make_env():
        return gymnasium.wrappers.NormalizeReward(RenderingEnv(5))

    result = evaluate(train_run(make_env), 2, env=make_env, video="a.gif")
    assert (result.video.score, result.returns) == (5, [5, 5])


def test_minigrid_video_has_color_even_if_factory_has_no_render_mode():
    train_run("MiniGrid-Empty-5x5-v0", backend="gymnasium")
    for env in ["MiniGrid-Empty-5x5-v0", lambda: gymnasium.make("MiniGrid-Empty-5x5-v0")]:
        assert not record_gif(env, max_steps=2).whole
        assert has_color(read_video("a.gif")[0][-1])


def test_atari_video_matches_policy_observations(monkeypatch):
    train_run("ALE/SpaceInvaders-v5", envs=1, steps=8, encoder="impala")
    observations, images, frame_rates, original_act = [], [], [], PolicyActor.act

    def record_observation(actor, step, greedy):
        observations.append(step["obs"].clone())
        return original_act(actor, step, greedy)

    def record_images(_, new_images, fps):
        images.extend(image.copy() for image in new_images)
        frame_rates.append(fps)

    monkeypatch.setattr(PolicyActor, "act", record_observation)
    monkeypatch.setattr(video_recorder, "write_video", record_images)
    record_gif("ALE/SpaceInvaders-v5", max_steps=151)
    assert (frame_rates, has_color(images[150])) == ([15], True)
    downsample = ScreenStack((210, 160), (84, 84, 1))
    (actual,), _ = downsample(torch.tensor(images[150][None]), torch.zeros(1, 0))
    np.testing.assert_allclose(actual[..., 0].long(), observations[150][0, :, :, -1], atol=3)


def test_maze_video_includes_minimap():
    train_run("dmlab_like")
    record_gif("dmlab_like", max_steps=5)
    frames, seconds = read_video("a.gif")
    assert (frames.shape, seconds) == ((6, 392, 840, 3), 0.4)


def test_minimap_connects_positions_except_across_respawn():
    state, minimap = maze.make_simulator().initial_state[0], Minimap()
    for x, y, respawn_count in [(1, 1, 0), (9, 1, 0), (9, 9, 1), (1, 9, 1)]:
        state["x"], state["y"], state["respawn_count"] = x * CELL_SIZE, y * CELL_SIZE, respawn_count
        minimap.update(state)
    image = minimap.render(np.zeros((72, 96, 3), np.uint8), 3, 10)

    def is_blue(x, y):
        return image[round(y * 360 / 11), 480 + round(x * 360 / 11), 2] > 150

    assert [is_blue(5, 1), is_blue(9, 5), is_blue(5, 9)] == [True, False, True]
