"""Custom algorithms that implement only the documented hooks."""

import torch

from asyncrl.learner.evolution import Evolution
from asyncrl.models.es_policy import EvolutionActor


class HillClimbing(Evolution):
    @staticmethod
    def make_actor(config, spec):
        return EvolutionActor(config, spec, publishes_members=True)

    def evolve(self, returns, steps):
        model = self.actor.model
        model.mean.data.copy_(model.members[returns.argmax()])
        generator = torch.Generator().manual_seed(self.get_generation_seed())
        noise = torch.randn(model.members.shape, generator=generator).to(model.members)
        model.members.copy_(model.mean.detach() + noise)
