"""Packs the textures and lookup tables that all envs share into one record.

A texel is a uint32 with red in its low byte, then green, blue and alpha.

To avoid aliasing at a distance, each texture is stored as a ripmap (an anisotropic mipmap), with
a level for every power-of-two width and height. The level of w by h texels starts at column w and
row h. Ripmaps are column-major, since walls are rendered in columns.
"""

from functools import cache

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import textures
from asyncrl.envs.maze.camera import HORIZON, RAY_SLOPES
from asyncrl.envs.maze.grid import CELL_SIZE, HEADING_COUNT
from asyncrl.envs.maze.textures import SKY_WIDTH, SURFACE_SIZE, THEME_COUNT, WALL_DECAL_COUNT

RIPMAP_STRIDE = 2 * SURFACE_SIZE
RIPMAP_SIZE = RIPMAP_STRIDE * RIPMAP_STRIDE

# Texture indices in `texels`. Walls and floors have one texture per theme, and one for corridors.
CORRIDOR_THEME = THEME_COUNT
DOOR_TEXTURE = CORRIDOR_THEME + 1
SHADED_OFFSET = DOOR_TEXTURE + 1  # of the darker walls and door, which make corners visible
FLOOR_OFFSET = 2 * SHADED_OFFSET
SKY_TEXTURE = FLOOR_OFFSET + CORRIDOR_THEME + 1  # a row-major panorama, not a ripmap

# Texture indices in `decals`, after the wall decals.
GOAL_SPRITE, APPLE_SPRITE = WALL_DECAL_COUNT, WALL_DECAL_COUNT + 1

MAX_TEXELS_PER_PIXEL = 1.4  # per axis


@cache
def build_assets() -> np.ndarray:
    """Return the [1] structured array whose element the kernels receive as `tables`."""
    walls = _build_ripmaps([*textures.generate_walls(), textures.generate_door()])
    shaded_walls = walls - (walls >> 2 & 0x3F3F3F)
    floors = _build_ripmaps(textures.generate_floors())
    sky = _pack_texels(textures.generate_sky(HORIZON))
    sprites = textures.generate_goal(), textures.generate_apple()
    angles = np.arange(HEADING_COUNT) * (2 * np.pi / HEADING_COUNT)
    max_sizes = np.clip(np.arange(SURFACE_SIZE + 1) * MAX_TEXELS_PER_PIXEL, 1, SURFACE_SIZE)
    return _pack_record(
        texels=np.concatenate([surface.ravel() for surface in (walls, shaded_walls, floors, sky)]),
        decals=_build_ripmaps([*textures.generate_wall_decals(), *sprites]),
        cos=np.rint(np.cos(angles) * CELL_SIZE).astype(np.int32),
        sin=np.rint(np.sin(angles) * CELL_SIZE).astype(np.int32),
        ray_slopes=RAY_SLOPES,
        sky_columns=np.rint(np.arctan(RAY_SLOPES) / (2 * np.pi) * SKY_WIDTH).astype(np.int32),
        mip_sizes=2 ** np.log2(max_sizes).astype(np.int32),
    )


@register_jitable
def get_mip_size(tables: Record, projected_size: np.float32) -> int:
    """Return the width or height of the level for a texture that spans `projected_size` pixels."""
    return tables.mip_sizes[np.uint32(min(projected_size, np.float32(SURFACE_SIZE)))]


def _pack_record(**tables: np.ndarray) -> np.ndarray:
    fields = [(name, table.dtype, table.shape) for name, table in tables.items()]
    return np.array([tuple(tables.values())], np.dtype(fields, align=True))


def _pack_texels(image: np.ndarray) -> np.ndarray:
    channels = np.zeros((*image.shape[:-1], 4), np.uint8)
    channels[..., : image.shape[-1]] = image * 255 + 0.5
    return channels.view(np.uint32)[..., 0]


def _build_ripmaps(images: list[np.ndarray]) -> np.ndarray:
    """Convert N float images of [S, S, channels] to [N, 2 S, 2 S] column-major texels."""
    row_levels = _prepend_mip_levels(np.stack([_pack_texels(image) for image in images]))
    return _prepend_mip_levels(row_levels.swapaxes(1, 2))


def _prepend_mip_levels(texels: np.ndarray) -> np.ndarray:
    """Prepend downsampled levels along axis 1, so that the level of size n starts at index n."""
    levels = [np.ascontiguousarray(texels)]
    while levels[0].shape[1] > 1:
        even, odd = levels[0][:, 0::2], levels[0][:, 1::2]
        levels.insert(0, (even | odd) - ((even ^ odd) >> 1 & 0x7F7F7F7F))  # bytewise mean
    return np.concatenate([levels[0], *levels], axis=1)
