"""Renders the first-person view: surfaces, then wall decals, then item sprites.

Surfaces (walls, doors, floor and sky) take nearly all of a step's time. They are rendered in pairs
of rows, from the horizon outward. The loops over columns are separate and branchless so that they
compile to SIMD; only the texel fetch is not vectorized.
"""

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32

from asyncrl.envs.kernels.simulator import Record
from asyncrl.envs.maze import assets, camera, grid
from asyncrl.envs.maze.assets import CORRIDOR_THEME, RIPMAP_SIZE, RIPMAP_STRIDE, get_mip_size
from asyncrl.envs.maze.camera import EYE_HEIGHT, FOCAL_LENGTH, HALF, HORIZON, WIDTH, to_cell_units
from asyncrl.envs.maze.raycast import cast_rays
from asyncrl.envs.maze.state import NO_DECAL
from asyncrl.envs.maze.textures import DECAL_SIZE, SKY_WIDTH

# Decals and sprites are square, with sizes in cells. Wall decals are centered at eye height.
WALL_DECAL_WIDTH = float32(0.32)
GOAL_GEOMETRY = float32(0.56), float32(0.62)  # size, and height of the top edge
APPLE_GEOMETRY = float32(0.28), float32(0.4)

NEAR_PLANE = float32(0.1)  # an item at a smaller depth is in pickup range or outside the view

type Box = tuple[float32, float32, float32]  # a decal's top row, width and height, in pixels


@register_jitable(forceinline=True)  # callees inherit it, so their loops have constant trip counts
def render_frame(
    env: Record, asset_array: np.ndarray, image: np.ndarray, lane: int, lane_count: int
) -> None:
    """Render the columns of the [HEIGHT, WIDTH, 3] uint8 `image` that belong to `lane`.

    A lane reads nothing that another lane writes, so lanes need no synchronization.
    """
    # Unsigned indices remove the negative-index check from each array access.
    start, stop = np.uint64(lane * WIDTH // lane_count), np.uint64((lane + 1) * WIDTH // lane_count)
    columns, tables = range(start, stop), asset_array[0]
    cast_rays(env, tables, columns)
    _draw_surfaces(env, tables, image, columns)
    _draw_wall_decals(env, tables, image, columns)
    _draw_sprites(env, tables, image, columns)


@register_jitable
def _draw_surfaces(env: Record, tables: Record, image: np.ndarray, columns: range) -> None:
    _select_texture_columns(env, tables, columns)
    for row in range(HORIZON):
        _compute_texel_indices(env, tables, row, columns)
        _fetch_texels(env, tables, columns)
        _write_row(env.upper_row, image, HORIZON - 1 - row, columns)
        _write_row(env.lower_row, image, HORIZON + row, columns)


@register_jitable
def _select_texture_columns(env: Record, tables: Record, columns: range) -> None:
    """Select the column of the wall texture and of the sky for each screen column."""
    sky_offset = env.heading * SKY_WIDTH // grid.HEADING_COUNT
    for column in columns:
        cell, direction = env.hit_face[column] // 4, env.hit_face[column] % 4
        theme = env.theme if env.cells[cell] == grid.ROOM else CORRIDOR_THEME
        unshaded_texture = assets.DOOR_TEXTURE if cell == grid.NO_CELL else theme
        texture = unshaded_texture + direction % 2 * assets.SHADED_OFFSET
        wall_height = FOCAL_LENGTH / env.depth[column]
        width = get_mip_size(tables, env.face_width[column])
        height = max(2, get_mip_size(tables, wall_height))
        u = width + min(int(env.hit_u[column] * float32(width)), width - 1)
        column_start = texture * RIPMAP_SIZE + u * RIPMAP_STRIDE
        env.wall_texel_index[column] = column_start + height + height // 2
        env.wall_texel_step[column] = float32(height) / wall_height
        sky_column = (sky_offset + tables.sky_columns[column]) % SKY_WIDTH
        env.sky_texel_index[column] = assets.SKY_TEXTURE * RIPMAP_SIZE + sky_column


@register_jitable
def _compute_texel_indices(env: Record, tables: Record, row: int, columns: range) -> None:
    """Set `upper_row` and `lower_row` to the texel indices at `row` rows from the horizon."""
    screen_y = float32(row) + HALF
    floor_depth = EYE_HEIGHT * FOCAL_LENGTH / screen_y
    size = get_mip_size(tables, screen_y / floor_depth)  # the projected height of a floor cell
    x, y, scale = to_cell_units(env.x), to_cell_units(env.y), float32(size)
    level_start = assets.FLOOR_OFFSET * RIPMAP_SIZE + size * RIPMAP_STRIDE + size
    room_start = int32(level_start + env.theme * RIPMAP_SIZE)
    corridor_start = int32(level_start + CORRIDOR_THEME * RIPMAP_SIZE)
    for column in columns:
        offset = int32(screen_y * env.wall_texel_step[column])
        wall_index = env.wall_texel_index[column]
        sky_index = env.sky_texel_index[column] + row * SKY_WIDTH
        u = int32((x + floor_depth * env.ray_x[column]) * scale) & (size - 1)
        v = int32((y + floor_depth * env.ray_y[column]) * scale) & (size - 1)
        floor_start = room_start if env.room_row_mask[column] & 1 << row else corridor_start
        floor_index = floor_start + u * RIPMAP_STRIDE + v
        is_wall = env.depth[column] < floor_depth
        env.upper_row[column] = _select_int32(is_wall, wall_index - 1 - offset, sky_index)
        env.lower_row[column] = _select_int32(is_wall, wall_index + offset, floor_index)


@register_jitable
def _select_int32(condition: bool, if_true: int, if_false: int) -> int32:
    true_value, false_value = int32(if_true), int32(if_false)  # casting first avoids a branch
    return true_value if condition else false_value


@register_jitable
def _fetch_texels(env: Record, tables: Record, columns: range) -> None:
    for column in columns:
        env.upper_row[column] = tables.texels[env.upper_row[column]]
        env.lower_row[column] = tables.texels[env.lower_row[column]]


@register_jitable
def _write_row(texels: np.ndarray, image: np.ndarray, row: int, columns: range) -> None:
    for column in columns:
        texel = texels[column]
        for channel in range(3):
            image.flat[(row * WIDTH + column) * 3 + channel] = texel >> 8 * channel


@register_jitable
def _draw_wall_decals(env: Record, tables: Record, image: np.ndarray, columns: range) -> None:
    for column in columns:
        decal = env.face_decals[env.hit_face[column]]
        if decal == NO_DECAL:
            continue
        u = (env.hit_u[column] - HALF) / WALL_DECAL_WIDTH + HALF
        if 0 <= u < 1:
            width = WALL_DECAL_WIDTH * env.face_width[column]
            height = WALL_DECAL_WIDTH * FOCAL_LENGTH / env.depth[column]
            box = float32(HORIZON) - HALF * height, width, height
            _blend_column(tables, image, np.int64(column), np.int64(decal), u, box)


@register_jitable
def _draw_sprites(env: Record, tables: Record, image: np.ndarray, columns: range) -> None:
    """Draw the active items as billboards, back to front."""
    sprite = assets.APPLE_SPRITE if env.has_apples else assets.GOAL_SPRITE
    size, top = APPLE_GEOMETRY if env.has_apples else GOAL_GEOMETRY
    cos, sin = camera.get_view_direction(env, tables)
    for item_index in range(env.active_item_count):
        item_x, item_y = grid.get_cell_center(env.item_cells[item_index])
        x, y = to_cell_units(item_x - env.x), to_cell_units(item_y - env.y)
        depth = x * cos + y * sin
        if depth < NEAR_PLANE:
            continue
        scale = FOCAL_LENGTH / depth
        width = size * scale
        left = float32(WIDTH / 2) + (y * cos - x * sin) * scale - HALF * width
        box = float32(HORIZON) - (top - EYE_HEIGHT) * scale, width, width
        for column in _rasterize_span(left, width, np.int64(columns.start), np.int64(columns.stop)):
            if depth < env.depth[column]:
                u = (float32(column) + HALF - left) / width
                _blend_column(tables, image, column, sprite, u, box)


@register_jitable
def _rasterize_span(start: float32, length: float32, clip_start: int, clip_stop: int) -> range:
    """Return the pixels in [clip_start, clip_stop) whose centers are in the span."""
    return range(max(clip_start, int(start + HALF)), min(clip_stop, int(start + length + HALF)))


@register_jitable
def _blend_column(
    tables: Record, image: np.ndarray, column: int, decal: int, u: float32, box: Box
) -> None:
    """Alpha-blend the texels of `decal` at texture coordinate `u` into `column` of `image`."""
    top, width, height = box
    mip_width = min(get_mip_size(tables, width), DECAL_SIZE)
    mip_height = min(get_mip_size(tables, height), DECAL_SIZE)
    texels = tables.decals[decal, mip_width + min(int(u * float32(mip_width)), mip_width - 1)]
    texel_step = float32(mip_height) / height
    for row in _rasterize_span(top, height, 0, camera.HEIGHT):
        v = min(int((float32(row) + HALF - top) * texel_step), mip_height - 1)
        texel = np.int64(texels[mip_height + v])
        transparency = 255 - (texel >> 24)
        for channel in range(3):
            i = (row * WIDTH + column) * 3 + channel
            image.flat[i] = (texel >> 8 * channel & 255) + (image.flat[i] * transparency >> 8)
