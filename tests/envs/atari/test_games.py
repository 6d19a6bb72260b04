"""Compares each game with ale-py. `benchmarks/compare_atari.py` runs a longer comparison."""

import re
import struct
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import ale_py
import numba
import numpy as np
import pytest
from ale_py import roms

from asyncrl.envs.atari import ram_rules
from asyncrl.envs.atari.backends import create_envs
from asyncrl.envs.atari.games import GAMES
from asyncrl.envs.atari.settings import Settings
from asyncrl.envs.atari.simulator import build_tables
from asyncrl.envs.atari.state import GAME_OVER, LIVES, REWARD
from asyncrl.spec import allocate_arrays

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

# These cover every bank-switching scheme, both paddles and both joysticks.
REPRESENTATIVE_GAMES = "alien pong breakout asteroids jamesbond robotank solaris surround"
GAME_PARAMS = [
    name if name in REPRESENTATIVE_GAMES.split() else pytest.param(name, marks=pytest.mark.slow)
    for name in GAMES
]


@pytest.fixture
def compare_atari(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return import_module("compare_atari")


@numba.njit(_nrt=False)
def evaluate_rules(consoles, tables):
    ram_rules.evaluate_rules(consoles[0], tables[0])


def create_halted_state(ale, loop_index):
    """Return an ALE state whose CPU loops at RAM index `loop_index`, so it never modifies RAM."""
    for offset, byte in enumerate([0x4C, 0x80 + loop_index, 0x00]):  # JMP to itself
        ale.setRAM(loop_index + offset, byte)
    state = bytearray(ale.cloneState().serialize())
    struct.pack_into("<i", state, state.index(b"M6502Low") + 28, 0x80 + loop_index)
    return ale_py.ALEState(bytes(state))


def get_ram_test_values(game):
    """Map each RAM index that the formulas of `game` read to digits and comparison constants."""
    formulas = " ".join([game.score, game.lives, game.auxiliary, game.game_over])
    constants = [int(text, 0) for text in re.findall(r"(?:[=>]=?|&) (0x\w\w|\d+)", formulas)]
    values = {}
    for address in set(re.findall(r"(?:\[|\(|, )(0x\w\w)", formulas)):
        compared = [int(text, 0) for text in re.findall(rf"{address}\] == (\w+)", formulas)]
        extra = [0x10, 0x48] if address in game.score else [3, 7, 0xFE, 0xFF, *constants]
        values[int(address, 16) - 0x80] = [0, 0, 1, 2, 8, *compared, *compared, *extra]
    return dict(sorted(values.items()))


@pytest.mark.parametrize("game", GAME_PARAMS)
def test_emulator_matches_ale_on_every_frame_with_random_actions(game, compare_atari):
    frame_count = {"alien": 700, "breakout": 2000}.get(game, 300)
    result = compare_atari.compare_game(game, frame_count, seed_count=1)
    assert (result.difference, result.pixel_mismatch_count) == ("", 0)


def test_comparison_reports_first_difference(compare_atari, monkeypatch):
    monkeypatch.setitem(GAMES, "pong", replace(GAMES["pong"], paddle=0))
    difference = compare_atari.compare_game("pong", 99, 1).difference
    assert re.match(r"seed 0, frame \d+: RAM byte 0x.. is", difference)


@pytest.mark.parametrize("name", GAME_PARAMS)
def test_action_sets_and_ram_rules_match_ale_on_synthetic_ram(name):
    game, ale, rng = GAMES[name], ale_py.ALEInterface(), np.random.default_rng(0)
    ale.loadROM(roms.get_rom_path(name))
    assert game.actions.split() == [action.name for action in ale.getMinimalActionSet()]
    assert game.legal_actions.split() == [action.name for action in ale.getLegalActionSet()]
    ale.reset_game()
    settings = Settings(name, noop_max=0, use_fire_reset=False, channels_last=True)
    envs = create_envs(settings, "cpu", 1)
    envs.reset(np.zeros(1, np.uint64), allocate_arrays(settings.spec.fields, 1))
    tables = build_tables(game, roms.get_rom_path(name).read_bytes(), False)
    test_values = get_ram_test_values(game)
    loop_index = next(i for i in range(126) if test_values.keys().isdisjoint(range(i, i + 3)))
    halted_state, game_over_count, reward_count = create_halted_state(ale, loop_index), 0, 0
    for trial in range(300):
        if trial % 20 == 0 or ale.game_over():
            ale.restoreState(halted_state)
            consoles = envs.get_state_field("console")
        for ram_index, values in test_values.items():
            ale.setRAM(ram_index, values[rng.integers(len(values))])
        expected_reward = ale.act(0)
        consoles["ram"] = ale.getRAM()
        evaluate_rules(consoles, tables)
        variables = consoles["variables"][0, 0]
        is_game_over = bool(variables[GAME_OVER])
        actual = variables[REWARD], is_game_over, 0 if is_game_over else variables[LIVES]
        assert actual == (expected_reward, ale.game_over(), ale.lives())
        game_over_count += ale.game_over()
        reward_count += expected_reward != 0
    assert game_over_count > 0 and reward_count > 0
