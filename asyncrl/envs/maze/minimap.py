"""Video frames that show the observation next to a top-down map with the player's paths."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import grid
from asyncrl.envs.maze.camera import HEIGHT, WIDTH
from asyncrl.envs.maze.grid import CELL_SIZE, HALF_CELL, HEADING_COUNT, STRIDE, get_cell_center

type Point = tuple[float, float]

_OBSERVATION_SCALE = 5
_MAP_SIZE = _OBSERVATION_SCALE * HEIGHT
_CAPTION_HEIGHT = 32
_FRAME_SIZE = _OBSERVATION_SCALE * WIDTH + _MAP_SIZE, _MAP_SIZE + _CAPTION_HEIGHT
_SUPERSAMPLING = 2  # antialiases the map's lines
_CANVAS_SIZE = _SUPERSAMPLING * _MAP_SIZE

_BACKGROUND_COLOR, _TEXT_COLOR = (24, 26, 32), (230, 232, 236)
_CELL_COLORS = {
    grid.WALL: (48, 52, 64),
    grid.CORRIDOR: (214, 217, 224),
    grid.ROOM: (244, 244, 240),
    grid.OPEN_DOOR: (214, 217, 224),
    grid.CLOSED_DOOR: (214, 217, 224),
}
_DOOR_COLOR = (158, 94, 42)
_CURRENT_PATH_COLOR, _PREVIOUS_PATH_COLOR = (20, 100, 230), (160, 188, 230)
_PLAYER_COLOR, _GOAL_COLOR, _APPLE_COLOR = (10, 50, 150), (245, 150, 20), (210, 40, 40)
_ARROW_VERTICES = (0, 1), (2.4, 0.85), (math.pi, 0.25), (-2.4, 0.85)  # polar: angle, radius


class Minimap:
    """Records the player's positions in one episode, as one path per spawn."""

    def __init__(self) -> None:
        self._paths: list[list[Point]] = []
        self._episode_return = 0.0
        self._font = ImageFont.load_default(16)

    def update(self, env: Record) -> None:
        """Record the state `env`. Call it after the reset and after each step."""
        self._env = env.copy()
        if env["respawn_count"] == len(self._paths):
            self._paths.append([])
        self._paths[-1].append(self._to_canvas(env["x"], env["y"]))

    def render(self, observation: np.ndarray, step: int, reward: float) -> np.ndarray:
        """Add `reward` to the return; return an RGB frame with the [H, W, 3] `observation`."""
        self._episode_return += reward
        width = _OBSERVATION_SCALE * WIDTH
        view = Image.fromarray(observation).resize((width, _MAP_SIZE), Image.Resampling.NEAREST)
        frame = Image.new("RGB", _FRAME_SIZE, _BACKGROUND_COLOR)
        frame.paste(view)
        frame.paste(self._draw_map().reduce(_SUPERSAMPLING), (width, 0))
        draw, caption_y = ImageDraw.Draw(frame), _MAP_SIZE + _CAPTION_HEIGHT // 2
        captions_by_x = {
            12: f"step {step:,} of {self._env['max_steps']:,}",
            width // 2: f"return {self._episode_return:g}",
            width + 12: f"trip {len(self._paths)}: {len(self._paths[-1]) - 1:,} steps",
        }
        for x, text in captions_by_x.items():
            draw.text((x, caption_y), text, _TEXT_COLOR, self._font, anchor="lm")
        return np.asarray(frame)

    def _draw_map(self) -> Image.Image:
        env, grid_size = self._env, self._env["grid_size"]
        palette = np.array([color for _, color in sorted(_CELL_COLORS.items())], np.uint8)
        pixels = palette[env["cells"].reshape(STRIDE, STRIDE)[:grid_size, :grid_size]]
        image = Image.fromarray(pixels).resize((_CANVAS_SIZE,) * 2, Image.Resampling.NEAREST)
        draw, cell_size = ImageDraw.Draw(image), _CANVAS_SIZE / grid_size
        *previous_paths, current_path = self._paths
        for path in previous_paths:
            draw.line(path, _PREVIOUS_PATH_COLOR, 2 * _SUPERSAMPLING)
        for door_cell in np.flatnonzero(env["cells"] == grid.CLOSED_DOOR).tolist():
            x, y = get_cell_center(door_cell)
            dx, dy = (HALF_CELL, 0) if env["cells"][door_cell + 1] == grid.WALL else (0, HALF_CELL)
            endpoints = [self._to_canvas(x - dx, y - dy), self._to_canvas(x + dx, y + dy)]
            draw.line(endpoints, _DOOR_COLOR, 5 * _SUPERSAMPLING)
        color, radius = (_APPLE_COLOR, 0.2) if env["has_apples"] else (_GOAL_COLOR, 0.33)
        for item_cell in env["item_cells"][: env["active_item_count"]].tolist():
            draw.circle(self._to_canvas(*get_cell_center(item_cell)), radius * cell_size, color)
        draw.line(current_path, _CURRENT_PATH_COLOR, 3 * _SUPERSAMPLING, joint="curve")
        draw.circle(current_path[0], 0.12 * cell_size, _CURRENT_PATH_COLOR)
        heading = math.tau * env["heading"] / HEADING_COUNT
        draw.polygon(_get_arrow_polygon(*current_path[-1], heading, 0.4 * cell_size), _PLAYER_COLOR)
        return image

    def _to_canvas(self, x: int, y: int) -> Point:
        scale = _CANVAS_SIZE / (self._env["grid_size"] * CELL_SIZE)
        return float(x * scale), float(y * scale)


def _get_arrow_polygon(x: float, y: float, heading: float, length: float) -> list[Point]:
    vertices = [(heading + angle, length * radius) for angle, radius in _ARROW_VERTICES]
    return [(x + r * math.cos(angle), y + r * math.sin(angle)) for angle, r in vertices]
