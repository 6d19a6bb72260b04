"""The process layout for each combination of mode, device, backend, learners and Ray."""

from dataclasses import astuple
from itertools import product
from pathlib import Path

import pytest

import asyncrl
from asyncrl.config import Config
from asyncrl.errors import OptionError
from asyncrl.runner.topology import resolve_topology
from asyncrl.sampler.layout import Layout

CORE_COUNT = 8
MODES = ("auto", "async", "sync", "serial")
DEVICES_AND_BACKENDS = [("cpu", "native"), ("cuda", "native"), ("cuda", "cuda")]

# (mode, device, backend, learners, ray): (mode, trainer, sampler, world_size, worker_count).
# Every other combination is invalid.
EXPECTED_TOPOLOGIES = {
    ("auto", "cpu", "native", 1, None): ("sync", "shared_memory", "serial", 8, 8),
    ("sync", "cpu", "native", 1, None): ("sync", "shared_memory", "serial", 8, 8),
    ("async", "cpu", "native", 1, None): ("async", "local", "parallel", 1, 2),
    ("serial", "cpu", "native", 1, None): ("serial", "local", "serial", 1, 1),
    ("auto", "cuda", "native", 1, None): ("async", "local", "parallel", 1, 8),
    ("sync", "cuda", "native", 1, None): ("sync", "local", "parallel", 1, 8),
    ("async", "cuda", "native", 1, None): ("async", "local", "parallel", 1, 8),
    ("serial", "cuda", "native", 1, None): ("serial", "local", "serial", 1, 1),
    ("auto", "cuda", "cuda", 1, None): ("serial", "local", "serial", 1, 1),
    ("sync", "cuda", "cuda", 1, None): ("serial", "local", "serial", 1, 1),
    ("serial", "cuda", "cuda", 1, None): ("serial", "local", "serial", 1, 1),
    ("auto", "cpu", "native", 4, None): ("sync", "distributed", "serial", 4, 4),
    ("sync", "cpu", "native", 4, None): ("sync", "distributed", "serial", 4, 4),
    ("async", "cpu", "native", 4, None): ("async", "distributed", "parallel", 4, 4),
    ("auto", "cuda", "native", 4, None): ("async", "distributed", "parallel", 4, 8),
    ("sync", "cuda", "native", 4, None): ("sync", "distributed", "parallel", 4, 8),
    ("async", "cuda", "native", 4, None): ("async", "distributed", "parallel", 4, 8),
    ("auto", "cuda", "cuda", 4, None): ("sync", "distributed", "serial", 4, 4),
    ("sync", "cuda", "cuda", 4, None): ("sync", "distributed", "serial", 4, 4),
    ("auto", "cpu", "native", 1, "local"): ("async", "local", "ray", 1, None),
    ("async", "cpu", "native", 1, "local"): ("async", "local", "ray", 1, None),
    ("auto", "cuda", "native", 1, "local"): ("async", "local", "ray", 1, None),
    ("async", "cuda", "native", 1, "local"): ("async", "local", "ray", 1, None),
}


@pytest.mark.usefixtures("fake_gpus")
@pytest.mark.parametrize(("device", "backend"), DEVICES_AND_BACKENDS)
@pytest.mark.parametrize("mode", MODES)
def test_every_combination_has_expected_topology_or_is_rejected(mode, device, backend):
    for learners, ray in product([1, 4], [None, "local"]):
        config = Config(mode=mode, device=device, backend=backend, learners=learners, ray=ray)
        if expected := EXPECTED_TOPOLOGIES.get((mode, device, backend, learners, ray)):
            assert astuple(resolve_topology(config, CORE_COUNT, 1)) == (*expected, CORE_COUNT, 1)
        else:
            with pytest.raises(OptionError, match=r"--(ray|mode|backend)"):
                resolve_topology(config, CORE_COUNT, 1)


@pytest.mark.parametrize(
    ("mode", "device", "layout", "cores_per_learner"),
    [
        ("sync", "cpu", Layout(1, 60, 32, slot_count=1), 2),
        ("sync", "cuda", Layout(10, 6, 32, slot_count=10), 3),
        ("async", "cuda", Layout(10, 6, 32, slot_count=20), 3),
    ],
)
def test_layout_has_equal_groups_and_spare_slots_only_in_async_mode(
    mode, device, layout, cores_per_learner
):
    config = Config(mode=mode, device=device, backend="native", envs=60, workers=4)
    topology = resolve_topology(config, CORE_COUNT, env_multiple=3)
    assert topology.get_layout(config, env_count=60, worker_count=4) == layout
    assert topology.cores_per_learner == cores_per_learner


@pytest.mark.usefixtures("fake_gpus")
def test_learners_need_equal_shards_and_one_gpu_each():
    for learners, message in {3: "--envs must be a multiple of 3", 5: "torch finds 4"}.items():
        with pytest.raises(OptionError, match=message):
            asyncrl.fit("CartPole-v1", learners=learners)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "serial"}, "one process"),
        ({"workers": 3}, "omit --workers"),
        ({"mode": "async", "workers": 1}, "at least as many --workers"),
        ({"envs": 1}, "at most 1"),
        ({"ray": "local"}, "cannot be combined with --learners"),
    ],
)
def test_options_incompatible_with_learners_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        asyncrl.fit("CartPole-v1", learners=2, device="cpu", **options)
    assert not Path("runs").exists()
