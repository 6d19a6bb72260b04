import os

import psutil
import pytest

from asyncrl.utils.hardware import get_allowed_core_count, get_available_memory


def test_core_count_respects_affinity_and_cgroup_quota(tmp_path):
    affinity = os.sched_getaffinity(0)
    assert get_allowed_core_count(tmp_path) == len(affinity)
    try:
        os.sched_setaffinity(0, {max(affinity)})
        assert get_allowed_core_count(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, affinity)
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    assert get_allowed_core_count(tmp_path) == 1


def test_available_memory_respects_cgroup_limit(tmp_path):
    assert get_available_memory(tmp_path) > 2e9
    (tmp_path / "memory.max").write_text(f"{psutil.Process().memory_info().rss + 10**9}\n")
    assert get_available_memory(tmp_path) == pytest.approx(1e9, rel=0.1)
