"""The attribution of busy time to stages."""

from types import SimpleNamespace

import pytest
import torch

from asyncrl.sampler import stage_timer
from asyncrl.sampler.stage_timer import StageTimer


@pytest.mark.parametrize("use_cuda_events", [False, True])
def test_stages_accumulate_and_exclude_time_after_stop(monkeypatch, use_cuda_events):
    timestamps, awaited = iter([0, 1, 3, 7, 100, 108]), []

    class FakeEvent:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.seconds = next(timestamps)

        def synchronize(self):
            awaited.append(self.seconds)

        def elapsed_time(self, end):
            assert end.seconds <= awaited[-1]
            return (end.seconds - self.seconds) * 1000

    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    monkeypatch.setattr(stage_timer, "time", SimpleNamespace(perf_counter=timestamps.__next__))
    timer = StageTimer(use_cuda_events)
    for stages in ["policy", "envs", "policy"], ["envs"]:
        for stage in stages:
            timer.start_stage(stage)
        timer.stop()
    assert timer.busy_seconds == {"policy": 5, "envs": 10}
    assert awaited == ([7, 108] if use_cuda_events else [])


@pytest.mark.gpu
def test_kernel_time_belongs_to_stage_that_queued_it():
    timer = StageTimer(use_cuda_events=True)
    timer.start_stage("envs")
    torch.cuda._sleep(500_000_000)  # clock cycles
    timer.start_stage("policy")
    timer.stop()
    assert timer.busy_seconds["envs"] > timer.busy_seconds["policy"] >= 0
