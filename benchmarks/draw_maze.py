"""Renders docs/images/maze.png, a row of observations from `dmlab_like`."""

from pathlib import Path

import numpy as np
from harness import run_benchmark
from PIL import Image

from asyncrl.envs import maze
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.spec import allocate_arrays

EPISODES = (  # levels and seeds, selected for the content of their first frames
    ("obstructed_goals_small", 1271),
    ("obstructed_goals_small", 3796),
    ("object_locations_small", 3249),
    ("obstructed_goals_small", 3),
)
SCALE, GAP_PIXELS = 4, 12  # the gaps between frames are transparent


def render_first_frame(level: str, seed: int) -> Image.Image:
    env = CpuKernelEnv(maze.make_simulator(level), 1)
    buffers = allocate_arrays(env.spec.fields, 1)
    env.reset(np.array([seed], np.uint64), buffers)
    frame = Image.fromarray(buffers["obs"][0])
    return frame.resize((SCALE * frame.width, SCALE * frame.height), Image.Resampling.NEAREST)


def main(out: Path = Path(__file__).parents[1] / "docs/images/maze.png") -> None:
    frames = [render_first_frame(level, seed) for level, seed in EPISODES]
    stride = frames[0].width + GAP_PIXELS
    image = Image.new("RGBA", (len(frames) * stride - GAP_PIXELS, frames[0].height))
    for index, frame in enumerate(frames):
        image.paste(frame, (index * stride, 0))
    image.save(out, optimize=True)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
