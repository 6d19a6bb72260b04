import math

import pytest
import torch
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

from asyncrl.models.distributions import ActionDistribution
from asyncrl.spec import ACTION_MASK, EnvSpec, Leaf

MULTI_DISCRETE = Leaf("categories", (2,), "int64", low=(0, 0), high=(1, 3))


def test_mixed_action_has_joint_log_prob_and_entropy():
    leaves = {"action.0": MULTI_DISCRETE, "action.1": Leaf("numbers", (3,), "float32")}
    distribution, outputs = ActionDistribution(EnvSpec({}, leaves)), torch.randn(50, 9)
    actions, log_probs = distribution.sample(outputs, {}, greedy=False)
    first, second = Categorical(logits=outputs[:, :2]), Categorical(logits=outputs[:, 2:6])
    normal = Normal(outputs[:, 6:], distribution.components[1].log_std.exp())
    discrete, continuous = actions.values()
    expected = first.log_prob(discrete[:, 0]) + second.log_prob(discrete[:, 1])
    expected += normal.log_prob(continuous).sum(1)
    entropy = first.entropy() + second.entropy() + normal.entropy().sum(1)
    assert_close(log_probs, expected)
    assert_close(distribution.evaluate(outputs, actions), (expected, entropy))


def test_sample_follows_masked_probabilities():
    action = Leaf("categories", (), "int64", low=(0,), high=(3,))
    spec = EnvSpec({ACTION_MASK: Leaf("mask", (4,), "bool")}, {"action": action})
    distribution = ActionDistribution(spec)
    outputs = torch.tensor([1.0, 90, 2, 7]).log().repeat(100_000, 1)
    step = {ACTION_MASK: torch.tensor([True, False, True, True]).repeat(100_000, 1)}
    counts = distribution.sample(outputs, step, greedy=False)[0]["action"].bincount()
    assert counts[1] == 0
    assert_close(counts / 100_000, torch.tensor([0.1, 0, 0.2, 0.7]), atol=0.006, rtol=0)
    assert (distribution.sample(outputs, step, greedy=True)[0]["action"] == 3).all()


def test_fully_masked_element_is_uniform_with_zero_gradient(device):
    """The first element is fully masked, and is padded to the size of the second."""
    discrete = Leaf("categories", (1,), "int64", low=(0,), high=(2,))
    spec = EnvSpec({}, {"action.0": MULTI_DISCRETE, "action.1": discrete})
    distribution = ActionDistribution(spec).to(device)
    logits = torch.tensor([5.0, -5, 0, 9, 0, 0, 9, 0, 0], device=device).repeat(4000, 1)
    mask = torch.tensor([0, 0, 1, 0, 1, 1, 0, 0, 1], device=device).bool().repeat(4000, 1)
    actions, behavior_log_probs = distribution.sample(logits, {ACTION_MASK: mask}, greedy=False)
    first, second = actions["action.0"].t()
    assert (first.bincount() / 4000).tolist() == pytest.approx([0.5, 0.5], abs=0.03)
    assert (second.unique().tolist(), actions["action.1"].unique().tolist()) == ([0, 2, 3], [2])

    step = actions | {ACTION_MASK: mask}
    log_probs, entropy = distribution.evaluate(logits.requires_grad_(), step)
    for result in -behavior_log_probs, -log_probs, entropy:
        assert_close(result, torch.full_like(result, math.log(2 * 3)))
    (gradient,) = torch.autograd.grad((log_probs + entropy).sum(), logits)
    assert gradient.any(0).nonzero().flatten().tolist() == [2, 4, 5]
