"""Compares batched search with a single-tree reference, and with the solution of a small MDP."""

import math

import numpy as np
import pytest
import torch

from asyncrl.models.mcts import Prediction, TreeSearch
from asyncrl.models.mcts_kernels import (
    C_PUCT,
    C_SCALE,
    C_VISIT,
    FORCED_VISIT_SCALE,
    FORCED_VISIT_THRESHOLD,
    MAX_CANDIDATES,
    MIN_Q_RANGE,
)

GAMMA = 0.9


class TabularModel:
    def __init__(self, transitions, rewards, values, logits):
        self.transitions = torch.as_tensor(transitions)
        self.rewards, self.values, self.logits = (
            torch.as_tensor(table).float() for table in (rewards, values, logits)
        )

    def predict(self, states, rewards=None):
        return Prediction(states, rewards, self.values[states], self.logits[states])

    def recurrent_inference(self, states, actions):
        return self.predict(self.transitions[states, actions], self.rewards[states, actions])


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class ReferenceNode:
    """`q_history` contains the root's raw value and every Q-value that the tree has had."""

    def __init__(self, model, state, action_mask=True):
        self.model, self.state, self.raw_value = model, state, float(model.values[state])
        self.logits = np.where(action_mask, model.logits[state].double().numpy(), -np.inf)
        self.children, self.returns = {}, [[] for _ in self.logits]

    @property
    def visits(self):
        return np.array([len(returns) for returns in self.returns])

    def compute_completed_q(self):
        q_values = np.array([np.mean(returns or [0]) for returns in self.returns])
        is_visited, count = self.visits > 0, self.visits.sum()
        mean = np.average(q_values, weights=softmax(self.logits) * is_visited) if count else 0
        return np.where(is_visited, q_values, (self.raw_value + count * mean) / (1 + count))

    def compute_normalized_q(self, q_history):
        return self.compute_completed_q() / max(np.ptp(q_history), MIN_Q_RANGE)

    def compute_improved_logits(self, q_history):
        weight = (C_VISIT + self.visits.max()) * C_SCALE
        return self.logits + weight * self.compute_normalized_q(q_history)

    def select_action(self, q_history, use_gumbel):
        visits = self.visits
        if use_gumbel:
            min_visits = FORCED_VISIT_SCALE * (visits.sum() ** 0.5 - FORCED_VISIT_THRESHOLD**0.5)
            is_forced = visits + 1 <= min_visits * softmax(self.logits)
            scores = softmax(self.compute_improved_logits(q_history)) - visits / (1 + visits.sum())
            return np.argmax(np.where(is_forced | ~is_forced.any(), scores, -np.inf))
        bonus = C_PUCT * softmax(self.logits) * (1 + visits.sum()) ** 0.5 / (1 + visits)
        scores = self.compute_normalized_q(q_history) + bonus
        return np.argmax(np.where(self.logits > -np.inf, scores, -np.inf))

    def run_simulation(self, action, q_history, use_gumbel):
        if child := self.children.get(action):
            next_action = child.select_action(q_history, use_gumbel)
            next_value = child.run_simulation(next_action, q_history, use_gumbel)
        else:
            next_state = self.model.transitions[self.state, action]
            self.children[action] = ReferenceNode(self.model, next_state)
            next_value = self.children[action].raw_value
        reward = float(self.model.rewards[self.state, action])
        self.returns[action].append(reward + GAMMA * next_value)
        q_history.append(np.mean(self.returns[action]))
        return self.returns[action][-1]


def run_reference_search(model, state, action_mask, noise, simulation_count, use_gumbel):
    root = ReferenceNode(model, state, action_mask)
    q_history = [root.raw_value]
    if not use_gumbel:
        for _ in range(simulation_count):
            root.run_simulation(root.select_action(q_history, use_gumbel), q_history, use_gumbel)
        policy = root.visits / simulation_count
        return policy.argmax(), policy, policy @ root.compute_completed_q()

    def rank_actions(actions):
        scores = root.compute_improved_logits(q_history) + noise
        return sorted(actions, key=lambda action: -scores[action])

    candidates = rank_actions(np.flatnonzero(action_mask))[: min(MAX_CANDIDATES, simulation_count)]
    phase_count = max(1, math.ceil(math.log2(len(candidates))))
    while True:
        for _ in range(max(1, simulation_count // (phase_count * len(candidates)))):
            pending = list(candidates)
            while pending and root.visits.sum() < simulation_count:
                pending = rank_actions(pending)
                root.run_simulation(pending.pop(0), q_history, use_gumbel)
        if root.visits.sum() == simulation_count:
            policy = softmax(root.compute_improved_logits(q_history))
            return rank_actions(candidates)[0], policy, policy @ root.compute_completed_q()
        candidates = rank_actions(candidates)[: max(2, len(candidates) // 2)]


@pytest.mark.parametrize("use_gumbel", [True, False])
@pytest.mark.parametrize(("action_count", "simulation_count"), [(2, 70), (7, 3), (7, 25), (30, 40)])
def test_search_matches_single_tree_reference(action_count, simulation_count, use_gumbel):
    states, shape = torch.arange(12), (50, action_count)
    model = TabularModel(
        torch.randint(50, shape), torch.randn(shape), torch.randn(50), torch.randn(shape)
    )
    action_mask = torch.rand(12, action_count) < 0.7
    action_mask[:, 1], action_mask[0] = True, torch.arange(action_count) == 1
    torch.manual_seed(1)
    noise = -torch.empty(12, action_count).exponential_().log().numpy()
    torch.manual_seed(1)
    search = TreeSearch(model.recurrent_inference, simulation_count, GAMMA, use_gumbel)
    result = search(model.predict(states), action_mask, greedy=not use_gumbel)
    for i in range(12):
        action, policy, value = run_reference_search(
            model, i, action_mask[i].numpy(), noise[i], simulation_count, use_gumbel
        )
        assert result.actions[i] == action
        assert np.allclose(result.policies[i], policy, atol=1e-5)
        assert result.values[i] == pytest.approx(value, abs=1e-5)
    assert not result.policies[~action_mask].any()


@pytest.mark.parametrize("use_gumbel", [True, False])
def test_search_with_exact_dynamics_finds_optimal_action_and_value(use_gumbel):
    """Action 0 terminates with reward 0.3. Action 1 advances, with reward 1 from state 2."""
    transitions = [[3, 1], [3, 2], [3, 3], [3, 3]]  # state 3 is terminal
    rewards = [[0.3, 0], [0.3, 0], [0.3, 1], [0, 0]]
    optimal_values = [GAMMA**2, GAMMA, 1]
    model = TabularModel(transitions, rewards, np.zeros(4), np.zeros((4, 2)))
    search = TreeSearch(model.recurrent_inference, 10_000, GAMMA, use_gumbel)
    result = search(model.predict(torch.arange(3)), None, greedy=True)
    assert result.actions.tolist() == [1, 1, 1]
    assert result.values.tolist() == pytest.approx(optimal_values, rel=0.05)

    # With the optimal values and policy as well, a few simulations suffice.
    model = TabularModel(transitions, rewards, [*optimal_values, 0], [[0, 9]] * 4)
    search = TreeSearch(model.recurrent_inference, 16, GAMMA, use_gumbel)
    result = search(model.predict(torch.arange(3)), None, greedy=True)
    assert result.actions.tolist() == [1, 1, 1]
    assert result.values.tolist() == pytest.approx(optimal_values, rel=1e-4)


@pytest.mark.parametrize("use_gumbel", [True, False])
def test_search_noise_explores_exactly_the_unmasked_actions(use_gumbel):
    model = TabularModel([[0] * 4], [[9, 0, 0, 0]], [0], [[9, 0, 0, 0]])
    action_mask = torch.tensor([False, True, True, True]).expand(200, 4)
    search = TreeSearch(model.recurrent_inference, 4, GAMMA, use_gumbel)
    result = search(model.predict(torch.zeros(200, dtype=torch.int64)), action_mask, greedy=False)
    assert set(result.actions.tolist()) == {1, 2, 3}
