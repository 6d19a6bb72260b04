"""Streams frames to an MP4 or GIF file, so that memory use is independent of its length."""

import math
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, cast

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from asyncrl.errors import require_extra
from asyncrl.utils.files import atomic_write, validate_output_path

type _Frames = Iterator[Image.Image]

_MIN_LONG_SIDE = 400  # pixels; video players would blur a smaller image when they upscale it
_GIF_TICKS_PER_SECOND = 100
_GIF_MIN_FRAME_TICKS = 2  # browsers display a shorter frame for a tenth of a second


def validate_video_path(name: str | Path) -> Path:
    """Return the expanded path, or raise `OptionError` if no video can be written to it."""
    path = validate_output_path(name, (".mp4", ".gif"))
    if path.suffix.lower() == ".mp4":
        require_extra("an MP4, unlike a GIF,", "imageio_ffmpeg", "video")
    return path


def write_video(path: Path, images: Iterator[np.ndarray], fps: float) -> None:
    """Atomically write [H, W, 3] uint8 RGB `images`. The first one determines the video's size."""
    first_image = next(images)
    height, width, _ = first_image.shape
    scale = math.ceil(_MIN_LONG_SIDE / max(height, width))
    size = scale * width, scale * height
    frames = map(Image.fromarray, chain([first_image], images))
    resized_frames = (frame.resize(size, Image.Resampling.NEAREST) for frame in frames)
    write_frames = _write_mp4 if path.suffix.lower() == ".mp4" else _write_gif
    with atomic_write(path) as temporary_path:
        write_frames(temporary_path, resized_frames, size, fps)


def _write_mp4(path: Path, frames: _Frames, size: tuple[int, int], fps: float) -> None:
    """Run ffmpeg directly, because imageio's writer ignores its exit status."""
    from imageio_ffmpeg import get_ffmpeg_exe

    input_flags = f"-y -v error -f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i -"
    # Browsers decode only yuv420p, which requires an even width and height.
    pixel_flags = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
    encoder_flags = "-c:v libx264 -preset veryfast -threads 1 -movflags +faststart"
    flags = f"{input_flags} {pixel_flags} {encoder_flags}".split()
    with TemporaryFile("w+") as stderr:
        command = [get_ffmpeg_exe(), *flags, path.absolute()]
        ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr)
        with suppress(BrokenPipeError), ffmpeg:  # the exit status reports that failure
            cast(BinaryIO, ffmpeg.stdin).writelines(frame.tobytes() for frame in frames)
        if status := ffmpeg.wait():
            stderr.seek(0)
            raise OSError(stderr.readline().strip() or f"ffmpeg exited with status {status}")


def _write_gif(path: Path, frames: _Frames, size: tuple[int, int], fps: float) -> None:
    """Encode each frame's changed region separately, because Pillow's `save` buffers all frames."""
    previous = None
    with path.open("wb") as file:
        file.writelines(GifImagePlugin.getheader(Image.new("P", size), info={"loop": 0})[0])
        for frame, tick_count in _schedule_gif_frames(frames, fps):
            box = ImageChops.difference(previous, frame).getbbox() if previous else (0, 0, *size)
            box, previous = box or (0, 0, 1, 1), frame
            patch = _quantize_image(frame.crop(box))
            delay_ms = tick_count * 1000 // _GIF_TICKS_PER_SECOND
            data = GifImagePlugin.getdata(
                patch, box[:2], duration=delay_ms, include_color_table=True
            )
            file.writelines(data)
            data.clear()  # the list is in a reference cycle, so it would be freed late
        file.write(b";")


def _schedule_gif_frames(frames: _Frames, fps: float) -> Iterator[tuple[Image.Image, int]]:
    """Yield frames and their durations in ticks. Drop those that are too short, except the last."""
    elapsed_ticks = 0
    for frame_count, frame in enumerate(frames, 1):
        tick_count = round(frame_count * _GIF_TICKS_PER_SECOND / fps) - elapsed_ticks
        if tick_count >= _GIF_MIN_FRAME_TICKS:
            yield frame, tick_count
            elapsed_ticks += tick_count
    if tick_count < _GIF_MIN_FRAME_TICKS:
        yield frame, _GIF_MIN_FRAME_TICKS


def _quantize_image(image: Image.Image) -> Image.Image:
    """Median cut is exact for up to 256 colors, but slow for more."""
    method = Image.Quantize.MEDIANCUT if image.getcolors(256) else Image.Quantize.FASTOCTREE
    return image.quantize(method=method)
