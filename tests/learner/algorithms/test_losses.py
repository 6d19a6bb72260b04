"""Each algorithm's loss and exploration, on inputs with analytic results."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import create_test_trainer
from torch.testing import assert_close
from toy_envs import CounterEnv, NoiseEnv

from asyncrl.learner.algorithms.es import compute_centered_ranks
from asyncrl.learner.replay.buffer import Transitions
from asyncrl.spec import ACTION_MASK

CONTINUOUS_ENV = partial(NoiseEnv, actions=spaces.Box(-1, 1, (2,)))


def create_test_algorithm(env, **options):
    with create_test_trainer(env, **options) as (learner, _):
        return learner.algorithm


def set_constant_outputs(head, values):
    head.weight.data.zero_()
    head.bias.data.copy_(torch.tensor(values).flatten())


def make_transition(action, **next_fields):
    """Return one step with reward 1, discount 0.5 and weight 1."""
    observations = {"obs": torch.zeros(1, 4)}
    steps = observations | {"action": torch.tensor([action]), "entropy_return": torch.zeros(1)}
    return Transitions(steps, observations | next_fields, *torch.tensor([[1.0], [0.5], [1.0]]))


@pytest.mark.parametrize(
    ("algo", "expected"), [("impala", [1, 2, 2]), ("a2c", [1, 2, 2]), ("appo", [1, 2, 0])]
)
def test_gain_gradient_at_ratios_below_at_and_above_one(algo, expected):
    algorithm = create_test_algorithm(CounterEnv, algo=algo)
    log_ratio = torch.tensor([0.5, 1, 4]).log().requires_grad_()
    algorithm.gain(log_ratio.exp(), torch.tensor(2.0)).sum().backward()
    assert log_ratio.grad.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("double", "mask", "target"),
    [(False, None, 1 + 8 / 2), (True, None, 1 + 4 / 2), (True, [1, 0, 1, 1], 1 + 8 / 2)],
)
def test_apex_targets_follow_double_option_and_mask(double, mask, target):
    env = partial(NoiseEnv, masked="info" if mask else None)
    algorithm = create_test_algorithm(env, algo="apex", double=double, dueling=False)
    set_constant_outputs(algorithm.actor.model.head, [0.5, 2, 1, 0])
    set_constant_outputs(algorithm.parts["target"].model.head, [0.0, 4, 8, 0])
    next_fields = {ACTION_MASK: torch.tensor([mask]).bool()} if mask else {}
    metrics = algorithm.learn(algorithm.compute_targets(make_transition(0, **next_fields)))
    assert metrics["error"].item() == target - 0.5
    assert metrics["value_loss"].item() == (target - 0.5) ** 2
    assert algorithm.actor.model.head.bias[0] > 0.5


def test_dueling_head_adds_centered_advantages_to_value():
    network = create_test_algorithm(NoiseEnv, algo="apex", dueling=True).actor.model
    set_constant_outputs(network.head, [10.0, 1, 2, 3, 6])
    assert network.compute_q_values(network(make_transition(0).steps)).tolist() == [[8, 9, 10, 13]]


def test_c51_loss_is_cross_entropy_with_projected_target():
    algorithm = create_test_algorithm(NoiseEnv, algo="apex", dueling=False, atoms=3, value_range=2)
    online, target = algorithm.actor.model, algorithm.parts["target"].model
    set_constant_outputs(online.head, [[math.log(odds)] * 4 for odds in (1, 3, 4)])
    set_constant_outputs(target.head, [[logit] * 4 for logit in (-99, 0.0, -99)])
    # The next value is 0 with probability 1, so the target is 1: between the atoms at 0 and 2.
    loss = algorithm.learn(algorithm.compute_targets(make_transition(0)))["value_loss"].item()
    assert loss == pytest.approx(-(math.log(3 / 8) + math.log(4 / 8)) / 2)


def test_apex_epsilon_differs_per_env():
    options = {"envs": 3, "exploration_spread": 2, "exploration_persistence": 0}
    actor = create_test_algorithm(NoiseEnv, algo="apex", **options).actor
    actor.model.exploration.fill_(0.5)
    set_constant_outputs(actor.model.head, [0.0, 1, 0, 0, 0])
    step = {"obs": torch.zeros(30_000, 4), "env": torch.arange(30_000) % 3, "state": None}
    non_greedy_fractions = (actor.act(step)[0]["action"] != 0).view(-1, 3).float().mean(0)
    assert (non_greedy_fractions / 0.75).tolist() == pytest.approx([0.5, 0.25, 0.125], abs=0.02)
    assert not actor.act(step, greedy=True)[0]["action"].any()


def test_apex_random_action_persists_per_env():
    options = {"envs": 2000, "exploration_persistence": 0.8}
    actor = create_test_algorithm(NoiseEnv, algo="apex", **options).actor
    step = {"obs": torch.zeros(2000, 4), "env": torch.arange(2000), "state": None}
    first, second = (actor.act(step)[0]["action"] for _ in range(2))
    assert (first == second).float().mean() == pytest.approx(0.8 + 0.2 / 4, abs=0.03)
    assert first.bincount().min() > 400


@pytest.mark.parametrize(("option", "expected_std"), [("final", 0.1), ("scheduled", 0.3)])
def test_td3_agent_explores_at_final_rate_outside_training(option, expected_std):
    actor = create_test_algorithm(CONTINUOUS_ENV, algo="td3", evaluation_exploration=option).actor
    actor.model.exploration.fill_(0.3)
    step = {"obs": torch.zeros(5000, 4), "state": None}
    training_step = step | {"env": torch.zeros(5000, dtype=torch.int64)}
    assert actor.act(step)[0]["action"].std().item() == pytest.approx(expected_std, rel=0.05)
    assert actor.act(training_step)[0]["action"].std().item() == pytest.approx(0.3, rel=0.05)


def create_with_constant_critics(algo):
    """The online critics output 2 and 3, and the target critics 8 and 6."""
    algorithm = create_test_algorithm(CONTINUOUS_ENV, algo=algo, lr=0)
    for critics, values in (algorithm.critics, (2, 3)), (algorithm.target_critics.model, (8, 6)):
        for critic, value in zip((critics.first, critics.second), values, strict=True):
            set_constant_outputs(critic.head, [float(value)])
    return algorithm


def test_td3_losses_and_delayed_policy_update():
    algorithm = create_with_constant_critics("td3")
    metrics = algorithm.learn(make_transition([0.0, 0.0]))  # the target is 1 + 6 / 2
    assert metrics["value_loss"].item() == ((2 - 4) ** 2 + (3 - 4) ** 2) / 2
    assert metrics["policy_loss"].item() == -2
    target_bias = algorithm.target_critics.model.first.head.bias.item()
    assert target_bias == pytest.approx(8 - (8 - 2) / 200)
    algorithm.version = 1
    assert "policy_loss" not in algorithm.learn(make_transition([0.0, 0.0]))


def test_sac_losses_and_temperature_update(monkeypatch):
    algorithm = create_with_constant_critics("sac")
    set_constant_outputs(algorithm.actor.model.head, [0.0] * 4)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    metrics = algorithm.learn(make_transition([0.0, 0.0]))
    log_prob = -math.log(2 * math.pi)  # of two standard normals at 0, where tanh has slope 1
    target = 1 + (6 - 0.2 * log_prob) / 2
    expected_value_loss = ((2 - target) ** 2 + (3 - target) ** 2) / 2
    assert metrics["value_loss"].item() == pytest.approx(expected_value_loss)
    assert metrics["policy_loss"].item() == pytest.approx(0.2 * log_prob - 2)
    algorithm.optimizer.lr.fill_(0.01)
    algorithm.learn(make_transition([0.0, 0.0]))  # the entropy is above its target of -2
    assert algorithm.actor.model.log_temperature.exp() < 0.2


def test_sac_log_probs_equal_those_of_squashed_normal():
    policy = create_test_algorithm(CONTINUOUS_ENV, algo="sac").actor.model
    set_constant_outputs(policy.head, [0.3, -0.8, -1, -0.5])
    actions, log_probs = policy.sample({"obs": torch.zeros(50, 4)})
    normal = torch.distributions.Normal(torch.tensor([0.3, -0.8]), torch.tensor([-1, -0.5]).exp())
    expected = normal.log_prob(actions.atanh()) - (1 - actions**2).log()
    assert_close(log_probs, expected.sum(1), atol=1e-3, rtol=0)


def test_centered_ranks_average_ties():
    ranks = compute_centered_ranks(torch.tensor([7.0, -1, 7, 900, 0]))
    assert ranks.tolist() == [0.125, -0.5, 0.125, 0.5, -0.25]


def test_es_moves_toward_better_member_of_mirrored_pair():
    algorithm = create_test_algorithm(NoiseEnv, algo="es", envs=2, lr=0.01)
    model = algorithm.actor.model
    before, (first, second) = model.mean.detach().clone(), model.members.clone()
    assert_close(first - before, before - second)
    assert "members" not in model.state_dict()
    algorithm.version += 1
    algorithm.evolve(torch.tensor([1.0, 5.0]), steps=0)
    assert_close(model.mean.detach() - before, 0.01 * (second - before).sign(), atol=1e-3, rtol=0)


def test_cmaes_moves_to_weighted_mean_of_better_half():
    algorithm = create_test_algorithm(NoiseEnv, algo="cmaes", envs=4)
    members = algorithm.actor.model.members.clone()
    algorithm.evolve(torch.tensor([0.0, 9, 1, 5]), steps=0)
    weights = np.log(2.5) - np.log([1, 2])
    expected = (weights[0] * members[1] + weights[1] * members[3]) / weights.sum()
    assert_close(algorithm.actor.model.mean.detach(), expected)


def test_batched_population_forward_equals_per_member_forward():
    model = create_test_algorithm(CONTINUOUS_ENV, algo="cmaes").actor.model
    step = {"obs": torch.randn(3, 4), "env": torch.tensor([2, 0, 3])}
    outputs = model(step)
    for row, member in enumerate(step["env"]):
        weight_1, bias_1, weight_2, bias_2 = model.members[member].split([64, 16, 32, 2])
        hidden = ((step["obs"][row] @ weight_1.view(4, 16) + bias_1) / 2).tanh()
        assert_close(outputs[row], (hidden @ weight_2.view(16, 2) + bias_2) / 4)
