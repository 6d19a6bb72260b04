"""Procedural textures for the walls, floors, decals, sprites and sky.

Images are float arrays of [rows, columns, channels], with values in [0, 1].
"""

from collections.abc import Callable
from colorsys import hsv_to_rgb

import numpy as np

THEME_COUNT = 20
WALL_DECAL_COUNT = 80
SURFACE_SIZE = 64  # texels per side of a wall or floor
DECAL_SIZE = 32  # texels per side of a decal or sprite
SKY_WIDTH = 512

HUE_STEP = 0.381966  # the golden angle in turns, which keeps successive hues far apart

type Pattern = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A signed distance field of x and y with period 1, which is positive in the foreground."""

PATTERNS: tuple[Pattern, ...] = (
    lambda x, y: _triangle_wave(4 * x) - 0.6,  # stripes
    lambda x, y: 0.6 - np.hypot(_triangle_wave(3 * x), _triangle_wave(3 * y)),  # dots
    lambda x, y: _triangle_wave(3 * y + _triangle_wave(2 * x) / 2) - 0.55,  # chevrons
    lambda x, y: _triangle_wave(2 * x) + _triangle_wave(2 * y) - 1,  # diamonds
    lambda x, y: _triangle_wave(1.5 * np.hypot(*_triangle_wave(np.array([x, y])))) - 0.6,  # rings
    lambda x, y: 0.22 - np.minimum(_triangle_wave(2 * (x + y)), _triangle_wave(2 * (x - y))),  # net
    lambda x, y: _triangle_wave(4 * y + np.sin(4 * np.pi * x) / 5) - 0.6,  # ripples
    lambda x, y: _triangle_wave(2 * _triangle_wave(np.array([x, y])).max(axis=0)) - 0.55,  # squares
    lambda x, y: 0.12 - np.minimum(_triangle_wave(2 * x), _triangle_wave(2 * y)),  # tiles
)
TILE_PATTERN = PATTERNS[-1]


def generate_walls() -> list[np.ndarray]:
    """Return one wall texture per theme, followed by the corridor wall."""
    images = []
    for theme in range(THEME_COUNT):
        hue = theme * HUE_STEP
        colors = _make_color(hue, 0.62, 0.8), _make_color(hue + 0.06, 0.34, 0.96)
        images.append(_fill_pattern(PATTERNS[theme % len(PATTERNS)], *colors))
    colors = _make_color(0.1, 0.2, 0.74), _make_color(0.1, 0.2, 0.52)
    images.append(_fill_pattern(_compute_brick_pattern, *colors))
    for image in images:  # dark top and bottom edges contrast with every sky and floor
        image[:2] *= 0.6
        image[-4:] *= 0.5
    return images


def generate_floors() -> list[np.ndarray]:
    """Return one floor texture per theme, followed by the corridor floor."""
    images = []
    for theme in range(THEME_COUNT):
        hue = theme * HUE_STEP + 0.42
        colors = _make_color(hue, 0.5, 0.42), _make_color(hue, 0.42, 0.55)
        images.append(_fill_pattern(PATTERNS[(2 * theme + 3) % len(PATTERNS)], *colors))
    colors = _make_color(0.6, 0.1, 0.4), _make_color(0.6, 0.1, 0.28)
    return [*images, _fill_pattern(TILE_PATTERN, *colors)]


def generate_door() -> np.ndarray:
    x, y = _get_texel_centers(SURFACE_SIZE)
    panel_weight = _smooth_edge(_triangle_wave(4 * x) - 0.25)
    stripe_weight = _smooth_edge(_triangle_wave(4 * (x + y)) - 0.5)
    border_mask = np.minimum(_triangle_wave(x), _triangle_wave(y)) < 0.12
    panel = _mix_colors(_make_color(0.6, 0.55, 0.3), _make_color(0.6, 0.5, 0.42), panel_weight)
    stripes = _mix_colors(_make_color(0, 0, 0.1), _make_color(0.14, 0.9, 1), stripe_weight)
    image = _mix_colors(panel, stripes, _triangle_wave(y) > 0.75)
    return _mix_colors(image, _make_color(0.6, 0.08, 0.8), border_mask)


def generate_wall_decals() -> list[np.ndarray]:
    """Return RGBA decals with a border: every combination of 10 shapes and 8 color schemes."""
    x, y = _get_decal_coordinates()
    radius, angle = np.hypot(x, y), np.arctan2(x, -y)
    distance_fields = [  # positive inside the shape
        0.55 - radius,  # disk
        0.16 - abs(radius - 0.48),  # ring
        0.68 - abs(x) - abs(y),  # diamond
        0.18 - np.minimum(abs(x), abs(y)),  # cross
        0.18 - abs(abs(x) - abs(y)),  # diagonal cross
        np.minimum(0.5 - y, (y + 0.65) / 2 - abs(x)),  # triangle
        0.48 + 0.2 * np.cos(5 * angle) - radius,  # flower
        np.minimum(0.62 - radius, np.hypot(x - 0.35, y) - 0.48),  # crescent
        0.2 - abs(abs(y) - 0.38),  # bars
        np.sign(x * y),  # checkerboard
    ]
    border_mask = np.maximum(abs(x), abs(y)) > 0.86
    images = []
    for decal in range(WALL_DECAL_COUNT):
        scheme, shape = divmod(decal, len(distance_fields))
        hue = scheme / (WALL_DECAL_COUNT // len(distance_fields))
        foreground_hsv = (hue + 0.5, 0.15, 1) if (scheme + shape) % 2 else (hue, 0.6, 0.12)
        colors = _make_color(hue, 0.95, 0.95), _make_color(*foreground_hsv)
        image = _mix_colors(*colors, _smooth_edge(distance_fields[shape], 16))
        image[border_mask] = 0.08
        images.append(_add_alpha(image, np.ones_like(radius)))
    return images


def generate_goal() -> np.ndarray:
    """Return an RGBA striped orange balloon, with an outline for contrast with every wall."""
    x, y = _get_decal_coordinates()
    sphere = 0.76 - np.hypot(x, y + 0.22)
    cone = np.where(y > 0.24, 0.6 * (1.04 - y) - 0.8 * abs(x), -1)
    distance = np.maximum(sphere, cone)
    stripes = _smooth_edge(_triangle_wave(1.6 * (y + 0.3 * x * x)) - 0.6, 5)
    image = _mix_colors(_make_color(0.05, 1, 1), _make_color(0.14, 0.8, 1), stripes)
    outline = _smooth_edge(0.08 - distance, 16)
    image = _mix_colors(_shade_sphere(image, x, y), _make_color(0.03, 0.9, 0.2), outline)
    return _add_alpha(image, _smooth_edge(distance, 16))


def generate_apple() -> np.ndarray:
    x, y = _get_decal_coordinates()
    fruit = 0.7 - np.hypot(1.15 * (abs(x) - 0.26), y - 0.24)
    leaf = 0.2 - np.hypot(0.6 * (x - 0.25), y + 0.6 + 0.5 * x)
    image = _shade_sphere(_make_color(0.99, 0.97, 1), x, y - 0.25)
    image = _mix_colors(image, _make_color(0, 1, 0.3), _smooth_edge(0.08 - fruit))
    image = _mix_colors(image, _make_color(0.3, 0.9, 0.75), _smooth_edge(leaf, 16))
    return _add_alpha(image, _smooth_edge(np.maximum(fruit, leaf), 16))


def generate_sky(row_count: int) -> np.ndarray:
    """Return a [row_count, SKY_WIDTH, 3] panorama with clouds. Row 0 is at the horizon."""
    azimuth = np.linspace(0, 2 * np.pi, SKY_WIDTH, endpoint=False, dtype=np.float32)[None, :]
    elevation = np.linspace(0, 1, row_count, dtype=np.float32)[:, None]
    noise = np.zeros((row_count, SKY_WIDTH), np.float32)
    for x_frequency, y_frequency in ((3, 7), (5, 11), (8, 15), (13, 19), (23, 29)):
        phase = 1.5 * np.sin(y_frequency * elevation + x_frequency)
        x_wave = np.sin(x_frequency * (azimuth + x_frequency) + phase)
        noise += x_wave * np.sin(y_frequency * elevation + x_frequency**3) / x_frequency**0.5
    gradient = _mix_colors(_make_color(0.56, 0.25, 0.98), _make_color(0.6, 0.62, 0.9), elevation)
    return _mix_colors(gradient, _make_color(0, 0, 1), 0.85 * _smooth_edge(noise - 0.45, 1.4))


def _get_texel_centers(size: int) -> tuple[np.ndarray, ...]:
    """Return the [size, size] x and y coordinates, in [0, 1]."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) / size
    return np.meshgrid(centers, centers)


def _get_decal_coordinates() -> tuple[np.ndarray, np.ndarray]:
    """Return the [DECAL_SIZE, DECAL_SIZE] x and y coordinates, in [-1, 1]."""
    x, y = _get_texel_centers(DECAL_SIZE)
    return 2 * x - 1, 2 * y - 1


def _make_color(hue: float, saturation: float, value: float) -> np.ndarray:
    return np.array(hsv_to_rgb(hue % 1, saturation, value), np.float32)


def _mix_colors(background: np.ndarray, foreground: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return background + (foreground - background) * weight.astype(np.float32)[..., None]


def _triangle_wave(t: np.ndarray) -> np.ndarray:
    """Evaluate a triangle wave that is 0 at integers and 1 at half-integers."""
    return 2 * np.abs(t - np.rint(t))


def _smooth_edge(distance: np.ndarray, slope: float = 8) -> np.ndarray:
    """Evaluate an antialiased step from 0 to 1 at the zero crossing of the signed `distance`."""
    return np.clip(0.5 + distance * slope, 0, 1)


def _compute_brick_pattern(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0.14 - np.minimum(_triangle_wave(6 * y), 2 * _triangle_wave(3 * x + np.floor(6 * y) / 2))


def _fill_pattern(pattern: Pattern, background: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    distance = pattern(*_get_texel_centers(SURFACE_SIZE))
    return _mix_colors(background, foreground, _smooth_edge(distance))


def _add_alpha(image: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return premultiplied RGBA, which downsamples without color fringes."""
    alpha = alpha[..., None]
    return np.concatenate([image * alpha, alpha], axis=-1)


def _shade_sphere(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Add radial shading to `image`, with a specular highlight at the upper left."""
    highlight_distance = np.hypot(x + 0.25, y + 0.3)
    shaded = image * (1 - 0.25 * np.minimum(highlight_distance, 1.2) ** 2)[..., None]
    return _mix_colors(shaded, _make_color(0, 0, 1), _smooth_edge(0.1 - highlight_distance, 3))
