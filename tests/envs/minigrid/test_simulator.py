import subprocess
import sys

import numpy as np
import pytest

from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.minigrid.catalog import SPEC, TASKS
from asyncrl.envs.minigrid.simulator import make_simulator
from asyncrl.errors import OptionError
from asyncrl.spec import DONE, allocate_arrays


def collect_rollout(task, seeds, step_count=60):
    """Return the [T, B, ...] images and [T, B] done flags of a random policy in short episodes."""
    env = CpuKernelEnv(make_simulator(task, max_steps=20), len(seeds))
    out = allocate_arrays(SPEC.fields, len(seeds))
    env.reset(np.array(seeds, np.uint64), out)
    images, done_flags = [], []
    for action in np.random.default_rng(0).integers(7, size=step_count):
        env.step({"action": np.full(len(seeds), action)}, out)
        images.append(out["obs.image"].copy())
        done_flags.append(out["done_flags"].copy())
    return np.array(images), np.array(done_flags)


def test_catalog_does_not_import_numba_torch_or_minigrid():
    code = "import sys, asyncrl.envs.minigrid.catalog; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "torch", "minigrid"} & set(modules)


def test_make_simulator_suggests_closest_task():
    with pytest.raises(OptionError, match="did you mean 'MiniGrid-MemoryS7-v0'"):
        make_simulator("MiniGrid-MemoryS7")


@pytest.mark.parametrize("max_steps", [0, -1])
def test_make_simulator_rejects_nonpositive_max_steps(max_steps):
    with pytest.raises(OptionError, match="max_steps"):
        make_simulator("MiniGrid-Empty-5x5-v0", max_steps)


def test_episodes_depend_only_on_env_seed():
    task = "MiniGrid-KeyCorridorS4R3-v0"
    batch_images, _ = collect_rollout(task, [1, 2])
    single_images, _ = collect_rollout(task, [2])
    assert np.array_equal(batch_images[:, 1], single_images[:, 0])
    assert not np.array_equal(batch_images[:, 0], single_images[:, 0])


def test_reset_clears_state_of_previous_episode():
    for task in TASKS:
        used_env, new_env = (CpuKernelEnv(make_simulator(task), 16) for _ in range(2))
        out, seeds = allocate_arrays(SPEC.fields, 16), np.arange(16, dtype=np.uint64)
        used_env.reset(seeds + 100, out)
        for actions in np.random.default_rng(0).integers(7, size=(200, 16)):
            used_env.step({"action": actions}, out)
        used_env.reset(seeds, out)
        new_env.reset(seeds, out)
        assert (used_env.states == new_env.states).all(), task


def test_observations_are_within_spec_bounds():
    leaf = SPEC.observations["obs.image"]
    for task in TASKS:
        images, done_flags = collect_rollout(task, range(16))
        assert (done_flags & DONE).any()
        assert (images <= np.reshape(leaf.high, leaf.shape)).all(), task
