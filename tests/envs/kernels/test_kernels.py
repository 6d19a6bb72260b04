"""Tests the CPU launcher, the RNG and the disk cache."""

import os
import subprocess
import sys
import textwrap
from collections import Counter

import numpy as np
import pytest
from toy_simulators import NO_OP, TERMINATE, make_counter

from asyncrl.envs.kernels.cpu import CpuKernelEnv
from asyncrl.envs.kernels.rng import shuffle
from asyncrl.spec import TERMINATED, TRUNCATED, allocate_arrays

PACKAGE_SOURCE = """
    import numpy as np
    from numba.extending import register_jitable
    from asyncrl.envs.kernels.cpu import CpuKernelEnv
    from asyncrl.envs.kernels.simulator import Simulator
    from asyncrl.spec import EnvSpec, Leaf, allocate_arrays
    from .constants import REWARD

    @register_jitable
    def reset(env, assets): pass

    @register_jitable
    def step(env, assets, action): return REWARD, 0

    @register_jitable
    def render(env, assets, observation, lane, lane_count): pass

    def print_result():
        action = Leaf("categories", (), "int64", low=(0,), high=(1,))
        spec = EnvSpec({"obs": Leaf("numbers", (1,), "uint8")}, {"action": action})
        state = np.zeros(1, [("rng", "u8")])
        env = CpuKernelEnv(Simulator(spec, state, np.zeros(1), reset, step, render), 1)
        out = allocate_arrays(spec.fields, 1)
        env.step(out, out)
        print(int(out["reward"][0]), "loaded" if env._step.stats.cache_hits else "compiled")
"""


def test_cpu_env_autoresets_and_writes_final_observation_only_on_truncation():
    env = CpuKernelEnv(make_counter(), 3)
    out = allocate_arrays(env.spec.fields, 3)
    env.reset(np.arange(3, dtype=np.uint64), out)
    episode_id = out["obs"][0, 1]
    for actions in [NO_OP, NO_OP, TERMINATE], [NO_OP, NO_OP, NO_OP], [NO_OP, TERMINATE, NO_OP]:
        env.step({"action": np.array(actions)}, out)
    assert out["done_flags"].tolist() == [TRUNCATED, TERMINATED, 0]
    assert out["reward"].tolist() == [3, 3, 2]
    assert out["obs"][:, 0].tolist() == [0, 0, 2]
    assert out["final_obs"].tolist() == [[3, episode_id], [0, 0], [0, 0]]


def test_cpu_env_rejects_arrays_with_too_few_rows():
    env = CpuKernelEnv(make_counter(), 3)
    out = allocate_arrays(env.spec.fields, 2)
    with pytest.raises(ValueError, match="one row for each env"):
        env.reset(np.arange(3, dtype=np.uint64), out)
    with pytest.raises(ValueError, match="one row for each env"):
        env.step(out, out)


def test_shuffle_is_uniform():
    env = make_counter().initial_state.view(np.recarray)[0]
    permutation_counts = Counter()
    with np.errstate(over="ignore"):
        for _ in range(3000):
            shuffle(env, values := [0, 1, 2])
            permutation_counts[tuple(values)] += 1
    assert len(permutation_counts) == 6
    assert all(430 < count < 570 for count in permutation_counts.values())


@pytest.mark.slow
def test_disk_cache_is_per_simulator_and_invalidated_by_any_package_file(tmp_path):
    def start_process(*packages):
        code = "\n".join(f"import {package}; {package}.print_result()" for package in packages)
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = sys.executable, "-B", "-c", code
        return subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
        )

    def read_lines(process):
        return process.communicate(timeout=120)[0].splitlines()

    for package, reward in ("one", 1), ("two", 2):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(textwrap.dedent(PACKAGE_SOURCE))
        (tmp_path / package / "constants.py").write_text(f"REWARD = {reward}.0")

    concurrent_processes = start_process("one", "two"), start_process("two", "one")
    rewards = [[line.split()[0] for line in read_lines(p)] for p in concurrent_processes]
    assert rewards == [["1", "2"], ["2", "1"]]
    assert read_lines(start_process("one", "two")) == ["1 loaded", "2 loaded"]
    (tmp_path / "one" / "constants.py").write_text("REWARD = 3.0")
    assert read_lines(start_process("one", "two")) == ["3 compiled", "2 loaded"]
