"""A learner's state may gain tensors during a run."""

from pathlib import Path

import pytest
import torch
from helpers import fit_small_run, load_learner_state

import asyncrl
from asyncrl.parallel.snapshots import SnapshotBuffers

ALGORITHM_SOURCE = """
import torch
from asyncrl.learner.algorithms.appo import Appo

class WithAdam(Appo):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra = torch.zeros(100_000, requires_grad=True)
        self.adam = torch.optim.Adam([self.extra])

    def update(self, batch, steps):
        self.extra.grad = torch.ones_like(self.extra)
        self.adam.step()
        return super().update(batch, steps)

    def state_dict(self):
        return super().state_dict() | {"adam": self.adam.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.adam.load_state_dict(state["adam"])
"""


def test_snapshot_may_grow_and_shrink_while_other_buffer_stays_valid():
    buffers = SnapshotBuffers()
    first_handle = buffers.write({"weights": torch.ones(3)}, 0)
    for state in [{}, {0: torch.tensor(1.5), 1: [torch.arange(10**5), 7]}, {0: torch.ones(0, 2)}]:
        torch.testing.assert_close(buffers.read(buffers.write(state, 1)), state)
    assert buffers.read(first_handle)["weights"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_algorithm_with_torch_adam_state_trains_and_resumes():
    Path("with_adam.py").write_text(ALGORITHM_SOURCE)
    fit_small_run(algo="with_adam:WithAdam", mode="sync", workers=2, steps=96)
    assert load_learner_state()["adam"]["state"][0]["step"] == 3
    asyncrl.fit(run_dir="run", steps=160)
    assert load_learner_state()["adam"]["state"][0]["step"] == 5
