"""The Q-network for discrete actions, and its epsilon-greedy actor."""

import torch
from torch import Tensor, nn

from asyncrl.config import QLearningConfig
from asyncrl.models.layers import ScaledLinear
from asyncrl.models.off_policy_actor import OffPolicyNetwork, ScheduledExplorationActor
from asyncrl.spec import ACTION_MASK, Arrays, EnvSpec


class QNetwork(OffPolicyNetwork):
    def __init__(self, config: QLearningConfig, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        ((action_count,),) = (leaf.counts for leaf in spec.actions.values())
        self._head_shape = config.atoms, action_count + config.dueling
        self.head = ScaledLinear(self.encoder.size, config.atoms * self._head_shape[1], gain=0.1)
        self.max_value = config.value_range or 1.0  # in units of the learner's reward scale
        support = torch.linspace(-self.max_value, self.max_value, config.atoms)
        self.support = nn.Buffer(support, persistent=False)
        # One matrix product adds the state value to each advantage, and subtracts their mean.
        rows = [torch.ones(1, action_count), torch.eye(action_count) - 1 / action_count]
        self.dueling = nn.Buffer(torch.cat(rows), persistent=False) if config.dueling else None

    def forward(self, step: Arrays) -> Tensor:
        """Return [N, atoms, actions]: Q-values with one atom, otherwise logits over `support`."""
        outputs = self.head(self.encoder(step).float()).view(-1, *self._head_shape)
        return outputs if self.dueling is None else outputs @ self.dueling

    def compute_q_values(self, outputs: Tensor) -> Tensor:
        """Reduce [N, atoms, ...] `outputs` to [N, ...] expected Q-values."""
        if self._head_shape[0] == 1:
            return outputs[:, 0]
        return outputs.softmax(1).movedim(1, -1) @ self.support

    def select_greedy_actions(self, outputs: Tensor, step: Arrays) -> Tensor:
        """Return the [N] greedy actions of [N, atoms, actions] `outputs`, under `step`'s mask."""
        return masked_argmax(self.compute_q_values(outputs), step)


class QActor(ScheduledExplorationActor):
    """Epsilon-greedy, with epsilon decreasing by env index. Evaluation uses the last env's."""

    model: QNetwork

    def __init__(self, config: QLearningConfig, spec: EnvSpec) -> None:
        super().__init__(QNetwork(config, spec), spec, config.device, config)
        max_exponent = 1 + config.exploration_spread
        self._exponents = torch.linspace(1, max_exponent, config.envs, device=config.device)
        self._persistence, (leaf,) = config.exploration_persistence, spec.actions.values()
        self._random_scores = torch.rand(config.envs, leaf.counts[0]).to(config.device)

    def select_actions(self, step: Arrays, greedy: bool) -> Arrays:
        scores = self.model.compute_q_values(self.model(step))
        if not greedy:
            exponents, random_scores = self._exponents[-1], torch.rand_like(scores)
            if "env" in step:
                exponents = self._exponents[step["env"]]
                random_scores = self._update_random_scores(random_scores, step["env"])
            explores = torch.rand_like(scores[:, 0]) < self.get_exploration(step) ** exponents
            scores = torch.where(explores[:, None], random_scores, scores)
        ((name, leaf),) = self._spec.actions.items()
        return {name: masked_argmax(scores, step).view(-1, *leaf.shape)}

    def _update_random_scores(self, new_scores: Tensor, env_indices: Tensor) -> Tensor:
        """Keep each env's scores with probability `exploration_persistence`, and return them.

        Random actions that change on every step cancel out, and never reach a sparse reward.
        """
        persists = torch.rand_like(new_scores[:, :1]) < self._persistence
        scores = torch.where(persists, self._random_scores[env_indices], new_scores)
        self._random_scores[env_indices] = scores
        return scores


def masked_argmax(scores: Tensor, step: Arrays) -> Tensor:
    """Return the [N] argmax of [N, actions] `scores`, under the action mask if `step` has one."""
    if ACTION_MASK in step:
        scores = torch.where(step[ACTION_MASK], scores, -1e30)
    return scores.argmax(1)
