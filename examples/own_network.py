"""Trains CartPole with a custom encoder and a custom core: python examples/own_network.py"""

import tempfile

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.spec import Leaf


class Waves(nn.Module):
    """An encoder: learned sine features of the observation."""

    def __init__(self, observations: dict[str, Leaf]) -> None:
        super().__init__()
        self.angles = nn.Linear(observations["obs"].size, 64)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.angles(observations["obs"]).sin()


class LeakyMemory(nn.Module):
    """A core: an exponential moving average of its inputs, with a learned update rate."""

    def __init__(self, input_size: int, state_size: int) -> None:
        super().__init__()
        self.news = nn.Linear(input_size, state_size)
        self.rate = nn.Parameter(torch.zeros(state_size))

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.lerp(state, self.news(inputs).tanh(), self.rate.sigmoid())
        return state, state  # the output, and the next state


if __name__ == "__main__":  # every process of the run imports this file to find the classes
    with tempfile.TemporaryDirectory() as run_dir:
        asyncrl.fit(
            "CartPole-v1",
            encoder="own_network:Waves",
            core="own_network:LeakyMemory",
            core_size=32,
            steps=20_000,
            run_dir=run_dir,
        )
