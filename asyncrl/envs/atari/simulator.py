"""Builds the emulator's `Simulator`: its kernel functions, initial state and read-only assets."""

from dataclasses import replace

import numpy as np
from ale_py import roms

from asyncrl.envs.atari import (
    cartridge,
    collisions,
    console,
    episodes,
    motion,
    observations,
    palette,
    ram_rules,
    scanline,
    sprites,
    tia,
)
from asyncrl.envs.atari.games import GAMES, Game, parse_inputs
from asyncrl.envs.atari.settings import STACK, Settings
from asyncrl.envs.atari.state import CONSOLE_DTYPE, HEIGHT, WIDTH
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.kernels.simulator import Record, Simulator
from asyncrl.spec import allocate_arrays

_START_STATE_COUNT = 256
_TABLE_MODULES = scanline, cartridge, collisions, console, motion, ram_rules, sprites, tia
_TABLE_FIELDS = [field for module in _TABLE_MODULES for field in module.TABLE_FIELDS]
_ASSET_FIELDS = [
    ("tables", _TABLE_FIELDS),
    ("options", episodes.OPTION_FIELDS),
    ("y_filter", observations.FILTER_FIELDS),
    ("x_filter", observations.FILTER_FIELDS),
    ("rgb_palette", "u1", palette.RGB.T.shape),
    ("gray_palette", "u1", len(palette.GRAY)),
    ("start_states", CONSOLE_DTYPE, _START_STATE_COUNT),
]


def make_simulator(settings: Settings) -> Simulator:
    is_stack = settings.obs_type == STACK
    stack_fields = observations.get_stack_fields(settings) if is_stack else []
    state_fields = [*episodes.STATE_FIELDS, ("console", CONSOLE_DTYPE), *stack_fields]
    state = np.zeros(1, np.dtype(state_fields, align=True))
    state["console"]["ram"] = console.POWER_ON_RAM
    assets = _build_assets(settings)
    functions = episodes.reset_env, episodes.step_env, observations.select_renderer(settings)
    lane_count = settings.img_height if is_stack else WIDTH
    return Simulator(
        settings.spec, state, assets, *functions, gpu_lane_count=lane_count, is_divergent=True
    )


def build_tables(game: Game, rom: bytes, grayscale: bool) -> np.ndarray:
    """Return a [1] record array of the lookup tables that all consoles of `game` share.

    Frame buffers contain gray levels if `grayscale` is set, and palette indices otherwise.
    """
    array = np.zeros(1, np.dtype(_TABLE_FIELDS, align=True))
    tables = array.view(np.recarray)[0]
    for module in scanline, console, ram_rules:
        module.fill_tables(tables, game)
    for module in collisions, motion, sprites:
        module.fill_tables(tables)
    cartridge.fill_tables(tables, rom, game.cartridge)
    tia.fill_tables(tables, palette.GRAY if grayscale else np.arange(len(palette.GRAY)))
    return array


def _build_assets(settings: Settings) -> np.ndarray:
    array = np.zeros(1, np.dtype(_ASSET_FIELDS, align=True))
    assets = array.view(np.recarray)[0]
    grayscale = settings.obs_type == STACK and settings.grayscale
    rom = roms.get_rom_path(settings.game).read_bytes()  # type: ignore[union-attr]
    array["tables"] = build_tables(GAMES[settings.game], rom, grayscale)
    _fill_options(assets.options, settings)
    observations.fill_filter(assets.y_filter, settings.img_height, HEIGHT)
    observations.fill_filter(assets.x_filter, settings.img_width, WIDTH)
    assets.rgb_palette[:], assets.gray_palette[:] = palette.RGB.T, palette.GRAY
    if settings.cached_resets:
        array["start_states"] = _generate_start_states(settings)
    return array


def _fill_options(options: Record, settings: Settings) -> None:
    for name in options.dtype.fields.keys() & vars(settings):
        options[name] = getattr(settings, name)
    options.action_inputs[: len(settings.actions)] = parse_inputs(" ".join(settings.actions))
    options.sticky_threshold = round(settings.repeat_action_probability * episodes.PROBABILITY_ONE)
    options.fire_on_reset = settings.use_fire_reset and "FIRE" in settings.actions
    if settings.obs_type == STACK:
        options.rendered_frame_count = 2 if settings.maxpool and settings.frameskip > 1 else 1
    elif settings.is_single_env or settings.obs_type != "ram":
        options.rendered_frame_count = settings.frameskip  # any frame may end the episode


def _generate_start_states(settings: Settings) -> np.ndarray:
    """Return the [_START_STATE_COUNT] console states after consecutive uncached resets."""
    env = CpuKernelEnv(make_simulator(replace(settings, cached_resets=False)), 1)
    out = allocate_arrays(settings.spec.fields, 1)
    start_states = np.empty(_START_STATE_COUNT, CONSOLE_DTYPE)
    for index in range(_START_STATE_COUNT):
        env.reset(None if index else np.zeros(1, np.uint64), out)
        start_states[index] = env.states["console"][0]
    return start_states
