"""The policy of evolution strategies: one small MLP per env, each a flat weight vector."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from asyncrl.config import Config, ModelConfig
from asyncrl.models.distributions import ActionDistribution
from asyncrl.models.encoders import ACTIVATIONS
from asyncrl.models.layers import FastModule, OneHot
from asyncrl.models.normalizer import RunningMeanStd, create_observation_normalizer
from asyncrl.protocols import Actor
from asyncrl.spec import Arrays, EnvSpec, Field


class ObservationFlattener(FastModule):
    """Concatenates standardized continuous leaves and one-hot discrete leaves into [N, size]."""

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__()
        self._leaves = {k: leaf for k, leaf in spec.observations.items() if leaf.kind != "mask"}
        self._normalize = config.normalize_observations
        self._encoders = {
            name: OneHot(leaf.counts, leaf.low)
            if leaf.low
            else create_observation_normalizer(config, leaf, leaf.size)
            for name, leaf in self._leaves.items()
        }
        self.encoders = nn.ModuleList(self._encoders.values())
        self.size = sum(sum(leaf.counts) or leaf.size for leaf in self._leaves.values())

    def forward(self, step: Arrays) -> Tensor:
        columns = []
        for name, encoder in self._encoders.items():
            values = step[name].reshape(-1, self._leaves[name].size)
            if isinstance(encoder, OneHot):
                columns.append(encoder(values, torch.float32))
            else:
                columns.append(encoder(values) if self._normalize else values.float())
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0]

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        """Yield each observation normalizer with the name of its field."""
        return ((name, x) for name, x in self._encoders.items() if isinstance(x, RunningMeanStd))


class PopulationPolicy(FastModule):
    """Evaluates one MLP per row. Layers are scaled by fan-in, so one noise scale suits them all.

    Attributes:
        mean: The [parameters] mean of the search distribution.
        members: [envs, parameters] weights. They are in `state_dict` only if `publishes_members`.
    """

    def __init__(self, config: Config, spec: EnvSpec, publishes_members: bool) -> None:
        super().__init__()
        self.inputs = ObservationFlattener(config, spec)
        self.distribution = ActionDistribution(spec)
        self._layer_shapes = _get_layer_shapes(config, spec)
        self._sizes = [size for n_in, n_out in self._layer_shapes for size in (n_in * n_out, n_out)]
        self._activation = ACTIVATIONS[config.activation]
        self.mean = nn.Parameter(torch.zeros(sum(self._sizes)))
        for weight in self.mean.data.split(self._sizes)[:-2:2]:  # the output layer starts at 0
            weight.normal_()
        members = torch.zeros(config.envs, len(self.mean))
        self.members = nn.Buffer(members, persistent=publishes_members)
        self.to(config.device)

    def forward(self, step: Arrays) -> Tensor:
        """Return [N, distribution.size] outputs of the members `step["env"]`, or else of `mean`."""
        features = self.inputs(step).unsqueeze(1)
        if "env" in step:
            vectors = self.members.index_select(0, step["env"])
        else:
            vectors = self.mean.expand(features.shape[0], -1)
        parameters = vectors.split_with_sizes(self._sizes, 1)
        for index, (input_size, output_size) in enumerate(self._layer_shapes):
            weights = parameters[2 * index].view(-1, input_size, output_size)
            biases, scale = parameters[2 * index + 1][:, None], input_size**-0.5
            features = self._activation(features) if index else features
            features = torch.baddbmm(biases, features, weights, beta=scale, alpha=scale)
        return features[:, 0]


class EvolutionActor(Actor):
    """Always acts greedily, because all exploration is in parameter space."""

    model: PopulationPolicy

    def __init__(self, config: Config, spec: EnvSpec, publishes_members: bool) -> None:
        self.model = PopulationPolicy(config, spec, publishes_members)
        self.fields = spec.step_fields | {"env": Field((), "int64")}

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        actions, _ = self.model.distribution.sample(self.model(step), step, greedy=True)
        return actions, step["state"]


def count_parameters(config: ModelConfig, spec: EnvSpec) -> int:
    return sum((n_in + 1) * n_out for n_in, n_out in _get_layer_shapes(config, spec))


def _get_layer_shapes(config: ModelConfig, spec: EnvSpec) -> list[tuple[int, int]]:
    input_size, output_size = ObservationFlattener(config, spec).size, ActionDistribution(spec).size
    return list(pairwise([input_size, *config.hidden, output_size]))
