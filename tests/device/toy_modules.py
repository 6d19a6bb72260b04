"""Custom encoders, cores and algorithms. Those named `Syncing...` cannot be captured."""

import torch
from torch import nn

from asyncrl.learner.algorithms.apex import Apex
from asyncrl.learner.algorithms.appo import Appo

SYNCING_FUNCTIONS = {  # each takes a [3] CUDA tensor
    "item": lambda x: x.sum().item(),
    "branch": lambda x: x if x.any() else -x,
    "tolist": lambda x: x.tolist(),
    "device_to_host": lambda x: x.cpu(),
    "host_to_device": lambda x: torch.ones(3).to(x.device),
    "literal": lambda x: torch.tensor([1, 2], device=x.device),
    "list_index": lambda x: x[[0, 2]],
    "mask_index": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
}


class FlatEncoder(nn.Module):
    def __init__(self, observations):
        super().__init__()
        self.linear = nn.Linear(sum(leaf.size for leaf in observations.values()), 8)

    def forward(self, observations):
        columns = [values.reshape(len(values), -1).float() for values in observations.values()]
        return self.linear(torch.cat(columns, 1))


class ElmanCore(nn.Module):
    def __init__(self, input_size, size):
        super().__init__()
        self.linear = nn.Linear(input_size + size, size)

    def forward(self, inputs, state):
        state = self.linear(torch.cat([inputs, state], 1)).tanh()
        return state, state


class ScaledErrorApex(Apex):
    """Reads a mutable hyperparameter as a Python number, which a graph freezes."""

    mutable_hyperparameters = ("lr", "value_weight")

    def learn(self, batch):
        metrics = super().learn(batch)
        return metrics | {"error": metrics["error"] * self.config.value_weight}


class SyncingEncoder(FlatEncoder):
    def forward(self, observations):
        features = super().forward(observations)
        assert features.isfinite().all()
        return features


class SyncingCore(ElmanCore):
    def forward(self, inputs, state):
        return super().forward(inputs * torch.tensor([0.5], device=inputs.device), state)


class SyncingGain(Appo):
    def gain(self, ratio, advantages):
        return super().gain(ratio, advantages) / (1 + len(advantages[advantages > 0]))


class SyncingLearn(Apex):
    def learn(self, batch):
        metrics = super().learn(batch)
        self.max_error = metrics["error"].max().item()
        return metrics
