"""Compares the distribution of native layouts with the reference, the `minigrid` package."""

from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX

from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.minigrid import cells
from asyncrl.envs.minigrid.catalog import SPEC, TASKS, Family
from asyncrl.envs.minigrid.simulator import make_simulator
from asyncrl.envs.minigrid.state import NEIGHBOR_OFFSETS, NORTH, PADDING, SOUTH, STRIDE, to_position
from asyncrl.spec import allocate_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")  # MultiRoom-N4-S5-v0

NATIVE_SAMPLE_COUNT = 6000
REFERENCE_SAMPLE_COUNT = 2000
# The p-value of this G statistic is about 4e-8, and each task has thousands of comparisons.
MAX_G_STATISTIC = 30


class Layouts(NamedTuple):
    """N initial states, in the encoding of `minigrid`."""

    grids: np.ndarray  # [N, width, height, 3]
    poses: np.ndarray  # [N, 3]: x, y, direction
    observations: np.ndarray  # [N, 7, 7, 3]

    def select_rows(self, mask):
        return Layouts(*(array[mask] for array in self))


def reset_native_envs(task, env_count):
    """Return the states and the observations after a reset."""
    env = CpuKernelEnv(make_simulator(task), env_count)
    out = allocate_arrays(SPEC.fields, env_count)
    seeds = np.random.SeedSequence(0).generate_state(2 * env_count, np.uint64)
    env.reset(seeds[:env_count], out)  # state that leaks from this episode would bias the next
    env.reset(seeds[env_count:], out)
    return env.states, out["obs.image"]


def sample_native_layouts(task):
    states, observations = reset_native_envs(task, NATIVE_SAMPLE_COUNT)
    rows = states["grid"].reshape(-1, STRIDE, STRIDE)[:, PADDING:, PADDING:]
    grids = rows[:, : TASKS[task].height, : TASKS[task].width].transpose(0, 2, 1)
    y, x = np.divmod(states["agent_position"], STRIDE)
    poses = np.column_stack([x - PADDING, y - PADDING, states["direction"]])
    return Layouts(cells.build_encoding_table()[grids], poses, observations)


def sample_reference_layouts(task):
    env = gymnasium.make(task).unwrapped
    env.reset(seed=0)
    samples = []
    for _ in range(REFERENCE_SAMPLE_COUNT):
        observation = env.reset()[0]["image"]
        samples.append((env.grid.encode(), (*env.agent_pos, env.agent_dir), observation))
    return Layouts(*map(np.array, zip(*samples, strict=True)))


def extract_features(layouts):
    """Return [N, K] arrays of small nonnegative integers: cells, and statistics of objects."""
    sample_count, width, height, _ = layouts.grids.shape
    object_types, colors = layouts.grids[..., 0], layouts.grids[..., 1]
    x, y, _ = layouts.poses.T
    features = {"cell": layouts.grids, "pose": layouts.poses, "observation": layouts.observations}
    features["position"] = x * height + y
    for name in "wall", "lava", "door", "key", "ball", "box", "goal":
        mask = object_types == OBJECT_TO_IDX[name]
        column_counts, row_counts = mask.sum(2), mask.sum(1)
        left, top = (column_counts > 0).argmax(1), (row_counts > 0).argmax(1)
        features[f"{name} count"] = row_counts.sum(1)
        features[f"{name} count by column and row"] = np.hstack([column_counts, row_counts])
        features[f"{name} corner"] = np.column_stack([left, top])
        features[f"{name} relative corner"] = np.column_stack([left - x + width, top - y + height])
        masked_colors = np.where(mask, colors, len(COLOR_TO_IDX))
        color_counts = [(masked_colors == color).sum((1, 2)) for color in COLOR_TO_IDX.values()]
        features[f"{name} count by color"] = np.column_stack(color_counts)
        features[f"{name} distinct color count"] = np.count_nonzero(color_counts, axis=0)
    return {name: values.reshape(sample_count, -1) for name, values in features.items()}


def compute_max_g_statistic(sample_a, sample_b):
    """G-test the frequency of each value in each column of two samples; return the maximum G."""
    column_count, value_count = sample_a.shape[1], int(max(sample_a.max(), sample_b.max())) + 1
    offsets = np.arange(column_count) * value_count
    counts = np.array(
        [
            np.bincount((sample + offsets).ravel(), minlength=column_count * value_count)
            for sample in (sample_a, sample_b)
        ]
    )
    sample_sizes = np.array([[len(sample_a)], [len(sample_b)]])
    observed = np.array([counts, sample_sizes - counts])
    expected = observed.sum(1, keepdims=True) * sample_sizes / sample_sizes.sum()
    ratios = np.divide(observed, expected, out=np.ones_like(expected), where=observed > 0)
    return 2 * (observed * np.log(ratios)).sum((0, 1)).max()


def find_significant_differences(actual_layouts, reference_layouts):
    actual, reference = extract_features(actual_layouts), extract_features(reference_layouts)
    statistics = {name: compute_max_g_statistic(actual[name], reference[name]) for name in actual}
    return {name: round(g) for name, g in statistics.items() if g > MAX_G_STATISTIC}


def get_distinct_layouts(layouts):
    return {grid.tobytes() + pose.tobytes() for grid, pose, _ in zip(*layouts, strict=True)}


def get_cells(states, positions):
    return states["grid"][np.arange(len(states)), positions]


def list_tasks(family):
    return [task for task, settings in TASKS.items() if settings.family == family]


def test_layout_distribution_matches_reference(task):
    actual, reference = sample_native_layouts(task), sample_reference_layouts(task)
    assert find_significant_differences(actual, reference) == {}
    if len(get_distinct_layouts(actual)) < REFERENCE_SAMPLE_COUNT / 30:  # both cover the support
        assert get_distinct_layouts(actual) == get_distinct_layouts(reference)


def test_distribution_comparison_detects_bias():
    task = "MiniGrid-DoorKey-8x8-v0"
    layouts = sample_native_layouts(task)
    faces_east = layouts.poses[:, 2] == 0
    is_even_row = np.arange(NATIVE_SAMPLE_COUNT) % 2 == 0
    biased = layouts.select_rows(~faces_east | is_even_row)  # 1 in 7 face east instead of 1 in 4
    assert "pose" in find_significant_differences(biased, sample_reference_layouts(task))


@pytest.mark.parametrize("task", list_tasks(Family.MEMORY))
def test_memory_target_is_adjacent_to_object_that_matches_cue(task):
    states, _ = reset_native_envs(task, 200)
    target_positions, failure_positions = states["target_position"], states["failure_position"]
    offsets = (target_positions - failure_positions) // 2
    cues = get_cells(states, to_position(1, TASKS[task].height // 2 - 1))
    assert set(offsets) == {NEIGHBOR_OFFSETS[NORTH], NEIGHBOR_OFFSETS[SOUTH]}
    assert (get_cells(states, target_positions + offsets) == cues).all()
    assert (get_cells(states, failure_positions - offsets) == cues ^ cells.KEY ^ cells.BALL).all()


@pytest.mark.parametrize("task", list_tasks(Family.RED_BLUE_DOORS))
def test_red_blue_doors_stores_door_positions(task):
    states, _ = reset_native_envs(task, 200)
    assert (get_cells(states, states["red_door_position"]) == cells.CLOSED_DOOR | cells.RED).all()
    assert (get_cells(states, states["target_position"]) == cells.CLOSED_DOOR | cells.BLUE).all()


def test_unlock_target_is_locked_door():
    states, _ = reset_native_envs("MiniGrid-Unlock-v0", 200)
    target_cells = get_cells(states, states["target_position"])
    assert (target_cells & cells.TYPE_MASK == cells.LOCKED_DOOR).all()
