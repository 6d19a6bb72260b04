"""Batched Monte Carlo tree search, with one model call per simulation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.models import mcts_kernels

_DIRICHLET_ALPHA, _DIRICHLET_FRACTION = 0.3, 0.25  # of the noise in pUCT's root prior


class Prediction(NamedTuple):
    """A model's outputs for N latent states."""

    states: Tensor  # [N, ...]
    rewards: Tensor  # [N], of the transitions into `states`
    values: Tensor  # [N]
    logits: Tensor  # [N, actions]


class SearchResult(NamedTuple):
    actions: Tensor  # [N]
    policies: Tensor  # [N, actions] improved policies, which are 0 for masked actions
    values: Tensor  # [N]


@dataclass(frozen=True)
class TreeSearch:
    recurrent_inference: Callable[[Tensor, Tensor], Prediction]  # takes states and [N] actions
    simulation_count: int
    gamma: float
    use_gumbel: bool = True  # otherwise pUCT

    def __call__(self, root: Prediction, action_mask: Tensor | None, greedy: bool) -> SearchResult:
        """Search from `root`. The [N, actions] `action_mask` applies only to the root's actions."""
        (batch_size, action_count), device = root.logits.shape, root.states.device
        logits, candidates = root.logits.cpu(), np.ones((batch_size, action_count), bool)
        if action_mask is not None:
            candidates = _copy_to_numpy(action_mask | ~action_mask.any(1, keepdim=True))
        noise = torch.zeros(batch_size, action_count)
        if not greedy:
            noise = -noise.exponential_().clamp_(min=1e-20).log_()  # Gumbel noise
        logits = logits.where(torch.from_numpy(candidates), -torch.inf)
        if not (greedy or self.use_gumbel):
            logits = _add_dirichlet_noise(logits)

        node_count, root_arrays = self.simulation_count + 1, (noise.numpy(), candidates)
        trees = mcts_kernels.allocate_trees(batch_size, node_count, action_count)
        states = root.states.new_empty(node_count, *root.states.shape)
        states[0], flat_states = root.states, states.flatten(0, 1)
        mcts_kernels.initialize_roots(*trees, _copy_to_numpy(root.values), _copy_to_numpy(logits))
        for leaf in range(1, node_count):
            selection = mcts_kernels.select_leaves(*trees, *root_arrays, leaf, self.use_gumbel)
            parents, actions = (torch.from_numpy(array).to(device) for array in selection)
            parent_states = flat_states.index_select(0, parents)
            states[leaf], *outputs = self.recurrent_inference(parent_states, actions)
            host_outputs = tuple(map(_copy_to_numpy, outputs))
            mcts_kernels.back_up(*trees, leaf, host_outputs, float(self.gamma))
        results = mcts_kernels.extract_results(*trees, *root_arrays, self.use_gumbel)
        return SearchResult(*(torch.as_tensor(result, device=device) for result in results))


def _add_dirichlet_noise(logits: Tensor) -> Tensor:
    """Mix the prior with a Dirichlet sample over the actions whose `logits` are finite."""
    alphas = torch.full_like(logits, _DIRICHLET_ALPHA)
    noise = torch.distributions.Gamma(alphas, 1, validate_args=False).sample()
    noise *= logits > -torch.inf
    return logits.softmax(1).lerp(noise / noise.sum(1, keepdim=True), _DIRICHLET_FRACTION).log()


def _copy_to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a contiguous copy, so that each kernel is compiled for only one layout."""
    return tensor.cpu().numpy().copy()
