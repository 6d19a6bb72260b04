"""Tests the maze's generation, dynamics and rendering."""

import math
from itertools import combinations

import numba
import numpy as np
import pytest

from asyncrl.envs import maze
from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.maze.dynamics import PLAYER_RADIUS, Action
from asyncrl.envs.maze.grid import (
    CELL_SIZE,
    CLOSED_DOOR,
    CORRIDOR,
    HEADING_COUNT,
    NEIGHBOR_OFFSETS,
    OPEN_DOOR,
    ROOM,
    STRIDE,
    WALL,
    get_cell_center,
    get_cell_index,
)
from asyncrl.envs.maze.render import render_frame
from asyncrl.envs.maze.state import LEVELS, NO_DECAL
from asyncrl.envs.maze.textures import THEME_COUNT, WALL_DECAL_COUNT
from asyncrl.errors import OptionError
from asyncrl.spec import TRUNCATED, allocate_arrays

DOOR_LEVELS = [name for name, level in LEVELS.items() if level.has_doors]
WALKABLE_TYPES = CORRIDOR, ROOM, OPEN_DOOR
CENTER_CELL = 5 * STRIDE + 5


class MazeBatch:
    """Envs that have been reset, with their buffers. `state` is a view of env 0."""

    def __init__(self, level="obstructed_goals_small", env_count=1, first_seed=0):
        self.env = CpuKernelEnv(maze.make_simulator(level), env_count)
        self.out = allocate_arrays(maze.SPEC.fields, env_count)
        self.env.reset(np.arange(first_seed, first_seed + env_count, dtype=np.uint64), self.out)
        self.states = self.env.states
        self.state = self.states[0]

    def step(self, action=Action.FIRE, repeat_count=1):
        self.out["action"][:] = action
        for _ in range(repeat_count):
            self.env.step(self.out, self.out)
        return self.out

    def set_pose(self, cells, heading=0):
        self.states["x"], self.states["y"] = get_cell_center(np.asarray(cells, np.int64))
        self.states["heading"] = heading

    def render(self):
        return self.step()["obs"][0].astype(int)

    @property
    def position(self):
        return np.array([self.state["x"], self.state["y"]]) / CELL_SIZE


def make_empty_room(level="goal_locations_small", heading=0):
    """Return a one-room maze without decals; the player is at its center, the items in a corner."""
    mazes = MazeBatch(level)
    mazes.state["cells"].reshape(STRIDE, STRIDE)[1:10, 1:10] = ROOM
    mazes.state["face_decals"] = NO_DECAL
    mazes.state["item_cells"] = STRIDE + 1
    mazes.set_pose(CENTER_CELL, heading)
    return mazes


def find_cells(state, *cell_types):
    return set(np.flatnonzero(np.isin(state["cells"], cell_types)).tolist())


def find_reachable_cells(cells, start_cell):
    visited, frontier = set(), {int(start_cell)}
    while frontier:
        visited |= frontier
        neighbors = {cell + offset for cell in frontier for offset in NEIGHBOR_OFFSETS}
        frontier = neighbors & cells - visited
    return visited


def find_components(cells):
    components = []
    while cells:
        components.append(find_reachable_cells(cells, min(cells)))
        cells = cells - components[-1]
    return components


def get_difference_bounds(before, after):
    """Return the first and last row, and the first and last column, in which two images differ."""
    rows, columns = np.nonzero((before != after).any(axis=2))
    return rows.min(), rows.max(), columns.min(), columns.max()


def find_theme_dependent_pixels(mazes):
    image = mazes.render()
    mazes.state["theme"] = (mazes.state["theme"] + 1) % THEME_COUNT
    return (mazes.render() != image).any(axis=2)


def test_make_simulator_suggests_closest_level():
    with pytest.raises(OptionError, match="did you mean 'goal_locations_small'"):
        maze.make_simulator("goal_location_small")


@pytest.mark.parametrize("level", LEVELS)
def test_maze_is_enclosed_connected_and_has_no_dead_ends(level):
    interior = range(1, LEVELS[level].grid_size - 1)
    for state in MazeBatch(level, 100).states:
        cells = find_cells(state, *WALKABLE_TYPES, CLOSED_DOOR)
        assert all(cell // STRIDE in interior and cell % STRIDE in interior for cell in cells)
        assert len(find_components(cells)) == 1
        assert all(sum(cell + offset in cells for offset in NEIGHBOR_OFFSETS) > 1 for cell in cells)
        assert bool(find_cells(state, OPEN_DOOR, CLOSED_DOOR)) == LEVELS[level].has_doors


@pytest.mark.parametrize("level", LEVELS)
def test_rooms_have_level_shapes_and_contain_spawn_and_item_cells(level):
    shapes, room_counts = set(), set()
    for state in MazeBatch(level, 100).states:
        rooms = find_components(find_cells(state, ROOM))
        spawn_cells = set(state["spawn_cells"][: 5 * len(rooms)].tolist())
        item_cells = set(state["item_cells"][: 4 * len(rooms)].tolist())
        assert not spawn_cells & item_cells
        assert get_cell_index(state["x"], state["y"]) in spawn_cells
        assert state["item_count"] == (2 * len(rooms) if LEVELS[level].has_apples else 1)
        for room in rooms:
            assert (len(room & spawn_cells), len(room & item_cells)) == (5, 4)
            shapes.add(divmod(max(room) - min(room) + STRIDE + 1, STRIDE))
        room_counts.add(len(rooms))
    assert shapes == ({(3, 3), (3, 5), (5, 3)} if LEVELS[level].has_nonsquare_rooms else {(3, 3)})
    assert max(room_counts) == LEVELS[level].max_room_count


@pytest.mark.parametrize("level", DOOR_LEVELS)
def test_adjacent_regions_share_exactly_one_door(level):
    for state in MazeBatch(level, 50).states:
        regions = find_components(find_cells(state, ROOM, CORRIDOR))
        door_cells = find_cells(state, OPEN_DOOR, CLOSED_DOOR)
        for region_a, region_b in combinations(regions, 2):
            boundary_cells = {
                cell + offset
                for cell in region_a
                for offset in NEIGHBOR_OFFSETS
                if cell + 2 * offset in region_b
            }
            assert len(boundary_cells & door_cells) <= 1
            if boundary_cells and region_a | region_b <= find_cells(state, ROOM):
                assert len(boundary_cells & door_cells) == 1


def test_decals_are_distinct_and_cover_a_tenth_of_wall_faces():
    states = MazeBatch("obstructed_goals_large", 200).states
    for state in states[:20]:
        cells = find_cells(state, *WALKABLE_TYPES, CLOSED_DOOR)
        wall_faces = {
            4 * cell + direction
            for cell in cells
            for direction, offset in enumerate(NEIGHBOR_OFFSETS)
            if cell + offset not in cells
        }
        decal_faces = np.flatnonzero(state["face_decals"] != NO_DECAL)
        assert set(decal_faces) <= wall_faces
        distinct_decals = set(state["face_decals"][decal_faces])
        assert len(distinct_decals) == len(decal_faces) == len(wall_faces) // 10
    assert set(np.unique(states["face_decals"])) == {NO_DECAL, *range(WALL_DECAL_COUNT)}
    assert set(states["theme"]) == set(range(THEME_COUNT))


@pytest.mark.parametrize("level", DOOR_LEVELS)
def test_goal_rewards_respawns_player_and_randomizes_doors(level):
    mazes = MazeBatch(level, 50)
    for respawn_count in range(1, 4):
        previous_states = mazes.states.copy()
        mazes.set_pose(previous_states["item_cells"][:, 0])
        out = mazes.step()
        assert (out["reward"] == 10).all() and not out["done_flags"].any()
        assert (mazes.states["respawn_count"] == respawn_count).all()
        assert (mazes.states["cells"] != previous_states["cells"]).any(axis=1).mean() > 0.5
        assert len(set(mazes.states["heading"])) > 40
        for state, previous_state in zip(mazes.states, previous_states, strict=True):
            spawn_cell = get_cell_index(state["x"], state["y"])
            assert spawn_cell in state["spawn_cells"]
            reachable_cells = find_reachable_cells(find_cells(state, *WALKABLE_TYPES), spawn_cell)
            assert state["item_cells"][0] in reachable_cells
            assert len(find_cells(state, OPEN_DOOR)) >= len(find_cells(state, CLOSED_DOOR)) - 1
            assert find_cells(state, WALL) == find_cells(previous_state, WALL)
        for name in "item_cells", "face_decals", "theme":
            np.testing.assert_array_equal(mazes.states[name], previous_states[name])


@pytest.mark.parametrize(("distance", "expected_reward"), [(0.38, 10), (0.45, 0)])
def test_goal_is_collected_only_within_pickup_distance(distance, expected_reward):
    mazes = make_empty_room()
    mazes.state["item_cells"] = CENTER_CELL
    mazes.state["x"] += round(distance * CELL_SIZE)
    assert mazes.step()["reward"] == expected_reward


def test_apples_reward_once_and_respawn_when_all_are_collected():
    mazes = MazeBatch("object_locations_small")
    apple_cells = mazes.state["item_cells"][: mazes.state["item_count"]].tolist()
    for _ in range(2):
        for cell in apple_cells:
            mazes.set_pose(cell)
            assert [mazes.step()["reward"][0] for _ in range(2)] == [1, 0]
        assert get_cell_index(mazes.state["x"], mazes.state["y"]) in mazes.state["spawn_cells"]
    assert mazes.state["respawn_count"] == 2


@pytest.mark.parametrize(
    ("level", "max_steps"), [("obstructed_goals_small", 1350), ("obstructed_goals_large", 1800)]
)
def test_episode_ends_only_by_truncation(level, max_steps):
    mazes = MazeBatch(level)
    wall_cells, initial_obs = find_cells(mazes.state, WALL), mazes.out["obs"].copy()
    done_flags = [mazes.step()["done_flags"][0] for _ in range(max_steps)]
    assert done_flags == [0] * (max_steps - 1) + [TRUNCATED]
    np.testing.assert_array_equal(mazes.out["final_obs"], initial_obs)
    assert (mazes.out["obs"] != initial_obs).any()
    assert find_cells(mazes.state, WALL) != wall_cells
    assert mazes.state["step_count"] == 0


def test_episode_depends_only_on_its_seed():
    batch, single = MazeBatch(env_count=8), MazeBatch(first_seed=5)
    assert len({state["cells"].tobytes() for state in batch.states}) == 8
    single.step(Action.FORWARD_LEFT, repeat_count=30)
    single.env.reset(np.array([3], np.uint64), single.out)
    for action in np.random.default_rng(0).integers(len(Action), size=100):
        np.testing.assert_array_equal(batch.step(action)["obs"][3], single.step(action)["obs"][0])


@pytest.mark.parametrize("heading_degrees", [0, 45, 200])
@pytest.mark.parametrize(
    ("action", "relative_degrees"),
    [(Action.FORWARD, 0), (Action.BACK, 180), (Action.STRAFE_LEFT, -90), (Action.STRAFE_RIGHT, 90)],
)
def test_player_accelerates_in_three_steps_and_decelerates_over_two_fifths_of_a_cell(
    action, relative_degrees, heading_degrees
):
    mazes = make_empty_room(heading=heading_degrees * HEADING_COUNT // 360)
    positions = [mazes.position]
    for step_action in [action] * 5 + [Action.FIRE] * 12:
        mazes.step(step_action)
        positions.append(mazes.position)
    velocities = np.diff(positions, axis=0)
    speeds = np.hypot(*velocities.T)
    angle = math.radians(heading_degrees + relative_degrees)
    assert velocities[4] / 0.205 == pytest.approx([math.cos(angle), math.sin(angle)], abs=0.002)
    assert speeds[0] < speeds[1] < 0.2
    assert speeds[2:5] == pytest.approx(0.205, abs=1e-4)
    assert speeds[5:].sum() == pytest.approx(0.4, abs=0.02)
    assert speeds[-1] == 0


@pytest.mark.parametrize(
    ("action", "degrees_per_step", "moves_forward"),
    [
        (Action.TURN_LEFT, -8.45, False),
        (Action.TURN_RIGHT, 8.45, False),
        (Action.FORWARD_LEFT, -8.45, True),
        (Action.FORWARD_RIGHT, 8.45, True),
        (Action.FIRE, 0, False),
    ],
)
def test_turns_have_no_inertia(action, degrees_per_step, moves_forward):
    mazes = make_empty_room()
    mazes.step(action, repeat_count=2)
    mazes.step()
    assert mazes.state["heading"] * 360 / HEADING_COUNT == pytest.approx(2 * degrees_per_step % 360)
    assert (mazes.position[0] > 5.5) == moves_forward


def test_player_slides_along_wall_into_corner():
    mazes = make_empty_room(heading=HEADING_COUNT // 12)
    mazes.step(Action.FORWARD, repeat_count=60)
    assert mazes.position == pytest.approx([9.85, 9.85], abs=1e-4)


@pytest.mark.parametrize("direction", range(4))
@pytest.mark.parametrize(("door", "expected_distance"), [(CLOSED_DOOR, 0.85), (OPEN_DOOR, 4.35)])
def test_door_blocks_player_at_cell_center_only_if_closed(door, expected_distance, direction):
    mazes = make_empty_room(heading=direction * HEADING_COUNT // 4)
    mazes.state["cells"][CENTER_CELL + NEIGHBOR_OFFSETS[direction]] = door
    mazes.step(Action.FORWARD, repeat_count=30)
    assert np.hypot(*mazes.position - 5.5) == pytest.approx(expected_distance, abs=1e-4)


@pytest.mark.slow
def test_random_policy_has_low_return_and_never_enters_wall():
    mazes, rng, env_indices = MazeBatch(env_count=100), np.random.default_rng(0), np.arange(100)
    states, mean_return = mazes.states, 0
    for _ in range(1350):
        mean_return += mazes.step(rng.integers(len(Action), size=100))["reward"].mean()
        for x in states["x"] - PLAYER_RADIUS, states["x"] + PLAYER_RADIUS - 1:
            for y in states["y"] - PLAYER_RADIUS, states["y"] + PLAYER_RADIUS - 1:
                assert (states["cells"][env_indices, get_cell_index(x, y)] != WALL).all()
    assert 2.5 < mean_return < 8


def test_camera_has_90_degree_field_of_view_at_half_wall_height():
    mazes = make_empty_room()
    mazes.state["x"] = 8 * CELL_SIZE  # the wall is 2 cells away, so it is 48 / 2 rows high
    sky = mazes.render()[:24]
    depends_on_theme = find_theme_dependent_pixels(mazes)
    assert not depends_on_theme[:24].any() and depends_on_theme[24:].all()
    assert (sky[..., 2] >= sky[..., 0]).all()  # blue sky and white clouds


def test_corridor_textures_do_not_depend_on_theme():
    mazes = make_empty_room()
    mazes.state["cells"].reshape(STRIDE, STRIDE)[1:10, 7:10] = CORRIDOR  # from 1.5 cells away
    depends_on_theme = find_theme_dependent_pixels(mazes)
    assert not depends_on_theme[:52].any() and depends_on_theme[52:].all()


def test_closed_door_fills_its_cell_and_open_door_is_invisible():
    mazes = make_empty_room()
    mazes.state["cells"][CENTER_CELL + 3] = OPEN_DOOR
    image = mazes.render()
    mazes.state["cells"][CENTER_CELL + 3] = CLOSED_DOOR
    assert get_difference_bounds(image, mazes.render()) == (28, 43, 40, 55)


def test_wall_decal_is_a_third_of_a_cell_wide():
    mazes = make_empty_room()
    mazes.state["x"] = 9 * CELL_SIZE
    image = mazes.render()
    mazes.state["face_decals"][4 * (CENTER_CELL + 4)] = 0
    assert get_difference_bounds(image, mazes.render()) == (28, 43, 40, 55)


@pytest.mark.parametrize("level", ["goal_locations_small", "object_locations_small"])
def test_sprite_is_projected_to_correct_columns_and_occluded_by_walls(level):
    mazes = make_empty_room(level)
    image = mazes.render()
    mazes.state["item_cells"] = CENTER_CELL + 2 + STRIDE  # 2 cells forward and 1 to the right
    _, _, left, right = get_difference_bounds(image, mazes.render())
    assert (left + right) / 2 == pytest.approx(71.5, abs=1)
    assert 5 <= right - left <= 14

    mazes.state["cells"].reshape(STRIDE, STRIDE)[:, 6] = WALL
    image = mazes.render()
    mazes.state["item_cells"] = STRIDE + 1
    np.testing.assert_array_equal(mazes.render(), image)


def test_distant_wall_does_not_alias():
    mazes = make_empty_room()
    mazes.state["x"] = 3 * CELL_SIZE // 2
    for theme in range(THEME_COUNT):
        mazes.state["theme"] = theme
        image = mazes.render()
        mazes.state["y"] += CELL_SIZE // 64  # 1 texel at full resolution, but 0.1 pixels
        is_changed = (mazes.render() != image).any(axis=2)[34:38, 28:68]
        assert is_changed.mean() < 0.2


@pytest.mark.slow
def test_each_lane_renders_only_its_column_of_the_frame():
    render_lane = numba.njit(lambda envs, assets, *args: render_frame(envs[0], assets, *args))
    mazes, simulator = MazeBatch("object_locations_small", 10), maze.make_simulator()
    for i, expected in enumerate(mazes.out["obs"]):
        for lane in range(simulator.gpu_lane_count):
            states, image = mazes.states[i : i + 1].copy(), np.zeros_like(expected)
            states["depth"] = states["ray_x"] = 0  # as if no other lane had run
            render_lane(states, simulator.assets, image, lane, simulator.gpu_lane_count)
            np.testing.assert_array_equal(image[:, lane], expected[:, lane])
            assert not np.delete(image, lane, axis=1).any()
