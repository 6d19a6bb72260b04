"""Runs the same episodes in the native simulator and in the reference, the `minigrid` package."""

from collections import Counter, deque
from itertools import repeat

import gymnasium
import numpy as np
import pytest
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC

from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.minigrid.catalog import SPEC, TASKS, Family
from asyncrl.envs.minigrid.cells import BLUE, GRAY, OPEN_DOOR, TYPE_MASK, build_encoding_table
from asyncrl.envs.minigrid.simulator import make_simulator
from asyncrl.envs.minigrid.state import to_position
from asyncrl.spec import TERMINATED, TRUNCATED, allocate_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")  # MultiRoom-N4-S5-v0

CELLS_BY_ENCODING = {tuple(encoding): cell for cell, encoding in enumerate(build_encoding_table())}
DIRECTION_VECTORS = [tuple(vector.tolist()) for vector in DIR_TO_VEC]
CARRYABLE_TYPES = "key", "ball", "box"
DOOR_FIELDS = {  # by attribute of the reference env
    "door": "target_position",
    "blue_door": "target_position",
    "red_door": "red_door_position",
}

DOOR_EVENTS = {"open", "close"}
KEY_EVENTS = {"pick up key", "drop key", "fail to unlock", "unlock"}
EXPECTED_EVENTS = {
    Family.DOOR_KEY: KEY_EVENTS | DOOR_EVENTS,
    Family.RED_BLUE_DOORS: DOOR_EVENTS | {"failure"},
    Family.MEMORY: {"failure", "fail to pick up"},
    Family.LAVA_GAP: {"failure"},
    Family.DIST_SHIFT: {"failure"},
    Family.MULTI_ROOM: DOOR_EVENTS,
    Family.UNLOCK: KEY_EVENTS,
    Family.UNLOCK_PICKUP: KEY_EVENTS | DOOR_EVENTS | {"pick up box", "open box", "fail to pick up"},
    Family.KEY_CORRIDOR: KEY_EVENTS | DOOR_EVENTS | {"pick up ball", "fail to pick up"},
}


class LockstepEpisode:
    """One episode in both implementations, which are compared after every step."""

    def __init__(self, task, seed, max_steps=None):
        kwargs = {"max_steps": max_steps} if max_steps else {}
        self.reference = gymnasium.make(task, disable_env_checker=True, **kwargs).unwrapped
        self.native = CpuKernelEnv(make_simulator(task, max_steps), 1)
        self.out = allocate_arrays(SPEC.fields, 1)
        self.actions = []
        self.event_counts = Counter()
        self.done_flags = 0

        initial_obs, _ = self.reference.reset(seed=seed)
        self.native.reset(np.zeros(1, np.uint64), self.out)
        copy_reference_state(self.reference, self.native.states[0])
        self.native.states["step_count"] = -1  # an extra no-op step renders the initial observation
        self.native.step({"action": np.array([Actions.done])}, self.out)
        np.testing.assert_array_equal(self.out["obs.image"][0], initial_obs["image"])

    def run_actions(self, actions):
        for action in actions:
            self.step(action)
            if self.done_flags:
                break
        return self

    def step(self, action):
        self.event_counts[classify_action(self.reference, action)] += 1
        self.actions.append(action)
        observation, reward, terminated, truncated, _ = self.reference.step(action)
        self.native.step({"action": np.array([action])}, self.out)

        self.done_flags = TERMINATED * terminated | TRUNCATED * truncated
        assert self.out["done_flags"][0] == self.done_flags
        assert self.out["reward"][0] == np.float32(reward)
        if self.done_flags != TERMINATED:  # termination alone writes no final observation
            image = self.out["final_obs.image" if truncated else "obs.image"][0]
            assert np.array_equal(image, observation["image"])
        if terminated:
            self.event_counts["success" if reward else "failure"] += 1


def copy_reference_state(reference, state):
    for x, column in enumerate(reference.grid.encode().tolist()):
        for y, encoding in enumerate(column):
            state["grid"][to_position(x, y)] = CELLS_BY_ENCODING[tuple(encoding)]
    state["agent_position"] = to_position(*reference.agent_pos)
    state["direction"] = reference.agent_dir
    if hasattr(reference, "success_pos"):
        state["target_position"] = to_position(*reference.success_pos)
        state["failure_position"] = to_position(*reference.failure_pos)
    for attribute, field in DOOR_FIELDS.items():
        if hasattr(reference, attribute):
            y, x = divmod(reference.grid.grid.index(getattr(reference, attribute)), reference.width)
            state[field] = to_position(x, y)


def classify_action(reference, action):
    """Return the name of the event that `action` will cause, or None."""
    front_object, carried_object = reference.grid.get(*reference.front_pos), reference.carrying
    if front_object is None:
        return f"drop {carried_object.type}" if action == Actions.drop and carried_object else None
    if action == Actions.pickup and front_object.type in CARRYABLE_TYPES:
        is_rejected = carried_object or hasattr(reference, "success_pos")
        return "fail to pick up" if is_rejected else f"pick up {front_object.type}"
    if action == Actions.toggle and front_object.type == "box":
        return "open box"
    if action == Actions.toggle and front_object.type == "door":
        if front_object.is_locked:
            has_key = carried_object and carried_object.type == "key"
            is_match = has_key and carried_object.color == front_object.color
            return "unlock" if is_match else "fail to unlock"
        return "close" if front_object.is_open else "open"
    return None


def find_shortest_paths(reference):
    """Return, for each reachable object, the shortest action sequence that faces it (BFS)."""
    start_pose = (*map(int, reference.agent_pos), int(reference.agent_dir))
    paths_by_pose, queue, paths_by_object = {start_pose: []}, deque([start_pose]), {}
    while queue:
        x, y, direction = pose = queue.popleft()
        dx, dy = DIRECTION_VECTORS[direction]
        front_object = reference.grid.get(x + dx, y + dy)
        next_poses = {
            Actions.left: (x, y, (direction - 1) % 4),
            Actions.right: (x, y, (direction + 1) % 4),
        }
        if front_object is None or (front_object.type == "door" and front_object.is_open):
            next_poses[Actions.forward] = (x + dx, y + dy, direction)
        if front_object and front_object.type != "wall":
            paths_by_object.setdefault(front_object, paths_by_pose[pose])
        for action, next_pose in next_poses.items():
            if next_pose not in paths_by_pose:
                paths_by_pose[next_pose] = [*paths_by_pose[pose], action]
                queue.append(next_pose)
    return paths_by_object


def generate_exploration_actions(reference, rng):
    """Yield actions that visit objects and interact with them, interleaved with random actions."""
    visited = set()
    while True:
        if rng.random() < 0.3:
            yield from rng.integers(len(Actions), size=4).tolist()
        paths = find_shortest_paths(reference)
        objects = [obj for obj in paths if obj not in visited or rng.random() < 0.2]
        if not objects:
            visited.clear()
            yield from rng.integers(len(Actions), size=4).tolist()
            continue
        goals = [obj for obj in objects if obj.type == "goal"]
        target = goals[0] if goals and rng.random() < 0.3 else objects[rng.integers(len(objects))]
        visited.add(target)
        yield from paths[target]
        if target.type in CARRYABLE_TYPES:
            if reference.carrying and rng.random() < 0.7:
                yield from (Actions.left, Actions.left, Actions.drop, Actions.left, Actions.left)
            yield Actions.pickup if rng.random() < 0.8 else Actions.toggle
        else:
            yield Actions.toggle if target.type == "door" else Actions.forward


def run_exploration_episode(task, seed, max_steps=None):
    episode, rng = LockstepEpisode(task, seed, max_steps), np.random.default_rng(seed)
    return episode.run_actions(generate_exploration_actions(episode.reference, rng))


def test_episodes_match_reference(task):
    settings = TASKS[task]
    expected_events = {"success"} | EXPECTED_EVENTS.get(settings.family, set())
    if settings.has_lava:
        expected_events.add("failure")
    if settings.is_blocked:
        expected_events |= {"pick up ball", "drop ball"}
    event_counts = Counter()
    for seed in range(200):
        event_counts += run_exploration_episode(task, seed).event_counts
        if event_counts.total() > 3000 and expected_events <= set(event_counts):
            break
    assert expected_events <= set(event_counts)


def test_default_max_steps_matches_reference(task):
    episode = LockstepEpisode(task, seed=0).run_actions(repeat(Actions.left))
    assert episode.done_flags == TRUNCATED
    assert len(episode.actions) == TASKS[task].max_steps


def test_success_on_last_step_is_terminated_and_truncated(task):
    episodes = ((seed, run_exploration_episode(task, seed, max_steps=500)) for seed in range(50))
    seed, actions = next((seed, e.actions) for seed, e in episodes if e.event_counts["success"])
    episode = LockstepEpisode(task, seed, max_steps=len(actions)).run_actions(actions)
    assert episode.done_flags == TERMINATED | TRUNCATED
    assert episode.out["reward"][0] == np.float32(0.1)


def test_episodes_with_random_objects_match_reference():
    """Random objects produce occlusions and mismatched key colors that no task generates."""
    rng = np.random.default_rng(0)
    object_encodings = [
        encoding
        for encoding, cell in CELLS_BY_ENCODING.items()
        if cell & TYPE_MASK >= OPEN_DOOR and encoding[1] in (BLUE, GRAY)  # so keys often match
    ]
    event_counts = Counter()
    for seed in range(60):
        episode = LockstepEpisode("MiniGrid-FourRooms-v0", seed)
        reference = episode.reference
        encoded_grid = reference.grid.encode()
        for x, y in rng.integers(1, reference.width - 1, size=(120, 2)):
            if (x, y) != reference.agent_pos:
                encoded_grid[x, y] = object_encodings[rng.integers(len(object_encodings))]
        reference.grid, _ = reference.grid.decode(encoded_grid)
        copy_reference_state(reference, episode.native.states[0])
        episode.run_actions(generate_exploration_actions(reference, rng))
        event_counts += episode.event_counts
    assert KEY_EVENTS | DOOR_EVENTS | {"open box", "drop box", "drop ball"} <= set(event_counts)
