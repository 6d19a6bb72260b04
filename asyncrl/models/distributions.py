"""Action distributions, without the per-call validation that makes `torch.distributions` slow.

Each takes its [N, size] slice of the policy head's outputs. `sample` returns actions and [N]
log-probabilities; `evaluate` returns the [N] log-probabilities of given actions and [N] entropies.
"""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from asyncrl.models.layers import OneHot
from asyncrl.spec import ACTION_MASK, Arrays, EnvSpec, Leaf

_MASKED_LOGIT = -1e9  # has probability 0 but, unlike -inf, keeps the entropy finite
_PADDING_LOGIT = 2 * _MASKED_LOGIT  # has probability 0 even if every valid action is masked
_MIN_INITIAL_STD = 0.2
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(nn.Module):
    """An independent categorical distribution for each element of `leaf`."""

    # With smaller logits, the encoder gets almost no policy gradient until they have grown.
    initial_gain = 0.5

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        counts = leaf.counts
        self.size, self._shape = sum(counts), leaf.shape
        self._element_count, self._max_count = len(counts), max(counts)
        self.encode = OneHot(counts)
        is_valid = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self.padded_indices = nn.Buffer(is_valid.flatten().nonzero()[:, 0], persistent=False)

    def sample(self, logits: Tensor, greedy: bool) -> tuple[Tensor, Tensor]:
        scores = log_probs = self._compute_log_probs(logits)
        if not greedy:  # the Gumbel-max trick
            scores = log_probs - torch.empty_like(log_probs).uniform_(1e-20).log_().neg_().log_()
        actions = scores.max(0, keepdim=True).indices
        return actions.view(-1, *self._shape), self._sum_elements(log_probs.gather(0, actions))

    def evaluate(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._compute_log_probs(logits)
        action_log_probs = self._sum_elements(log_probs.gather(0, actions.view(1, -1)))
        return action_log_probs, -self._sum_elements((log_probs.exp() * log_probs).sum(0))

    def _compute_log_probs(self, logits: Tensor) -> Tensor:
        """Return [max_count, N * elements]: with few actions, SIMD must run across samples."""
        if self._element_count > 1:
            if (padded_size := self._element_count * self._max_count) > self.size:
                padded = logits.new_full((logits.shape[0], padded_size), _PADDING_LOGIT)
                logits = padded.index_copy(1, self.padded_indices, logits)
            logits = logits.reshape(-1, self._max_count)
        return logits.t().log_softmax(0)

    def _sum_elements(self, values: Tensor) -> Tensor:
        element_count = self._element_count
        return values.view(-1, element_count).sum(1) if element_count > 1 else values.view(-1)


class Gaussian(nn.Module):
    """A diagonal Gaussian whose learned standard deviation does not depend on the observation."""

    initial_gain = 0.01

    def __init__(self, leaf: Leaf, action_dim: int) -> None:
        """`action_dim` is the number of continuous elements in all leaves of the action."""
        super().__init__()
        self.size, self._shape = leaf.size, leaf.shape
        # One actuator must explore its full range to find a sparse reward. With many, that much
        # noise on each flips a robot over, and it converges to a gait on its back.
        initial_std = max(1 / action_dim, _MIN_INITIAL_STD)
        self.log_std = nn.Parameter(torch.full((leaf.size,), math.log(initial_std)))

    def sample(self, means: Tensor, greedy: bool) -> tuple[Tensor, Tensor]:
        noise = torch.zeros_like(means) if greedy else torch.randn_like(means)
        actions = torch.addcmul(means, noise, self.log_std.exp())
        return actions.view(-1, *self._shape), self._compute_log_prob(noise)

    def evaluate(self, means: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        noise = (actions.view_as(means) - means) / self.log_std.exp()
        entropy = (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum()
        return self._compute_log_prob(noise), entropy.expand(len(means))

    def encode(self, actions: Tensor, dtype: torch.dtype) -> Tensor:
        return actions.view(-1, self.size).clamp(-1, 1).to(dtype)

    def _compute_log_prob(self, noise: Tensor) -> Tensor:
        return (-0.5 * noise.square() - (self.log_std + _LOG_SQRT_2PI)).sum(1)


class ActionDistribution(nn.Module):
    """The product of the distributions of an action's leaves, with the step's action mask."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        action_dim = sum(leaf.size for leaf in spec.actions.values() if leaf.kind == "numbers")
        self._components: dict[str, Categorical | Gaussian] = {
            name: Categorical(leaf) if leaf.kind == "categories" else Gaussian(leaf, action_dim)
            for name, leaf in spec.actions.items()
        }
        self.components = nn.ModuleList(self._components.values())
        self._sizes = [component.size for component in self._components.values()]
        self.size = sum(self._sizes)

    def get_initial_gains(self) -> Tensor:
        """Return the [size] initialization gains of the policy head's outputs."""
        return torch.cat([torch.full((c.size,), c.initial_gain) for c in self._components.values()])

    def sample(self, outputs: Tensor, step: Arrays, greedy: bool) -> tuple[Arrays, Tensor]:
        """Return actions by field name and [N] joint log-probabilities, for [N, size] `outputs`."""
        actions, log_probs = {}, []
        pairs = zip(self._components.items(), self._mask_and_split(outputs, step), strict=True)
        for (name, component), parameters in pairs:
            actions[name], log_prob = component.sample(parameters, greedy)
            log_probs.append(log_prob)
        return actions, reduce(torch.add, log_probs)

    def evaluate(self, outputs: Tensor, step: Arrays) -> tuple[Tensor, Tensor]:
        """Return the [N] log-probabilities of the actions in `step`, and the [N] entropies."""
        pairs = zip(self._components.items(), self._mask_and_split(outputs, step), strict=True)
        results = [c.evaluate(parameters, step[name]) for (name, c), parameters in pairs]
        log_probs, entropies = zip(*results, strict=True)
        return reduce(torch.add, log_probs), reduce(torch.add, entropies)

    def encode(self, actions: Arrays) -> Tensor:
        """Return [N, size] features of `actions`, for use as a network input."""
        features = [c.encode(actions[name], torch.float32) for name, c in self._components.items()]
        return torch.cat(features, 1)

    def _mask_and_split(self, outputs: Tensor, step: Arrays) -> tuple[Tensor, ...]:
        if ACTION_MASK in step:
            outputs = torch.where(step[ACTION_MASK].view(outputs.shape), outputs, _MASKED_LOGIT)
        return outputs.split(self._sizes, 1) if len(self._sizes) > 1 else (outputs,)
