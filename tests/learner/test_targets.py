import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from asyncrl.learner.targets import (
    bootstrap_truncations,
    compute_gae,
    compute_vtrace,
    project_onto_support,
)
from asyncrl.spec import LIFE_LOST, SKIPPED, TERMINATED, TRUNCATED

FLOATS = st.floats(-100, 100)
DONE_FLAGS = st.sampled_from(
    [0, 0, 0, TERMINATED, TRUNCATED, TERMINATED | TRUNCATED, LIFE_LOST, TERMINATED | SKIPPED]
)


def compute_on_policy_vtrace(rewards, discounts, values, gae_lambda):
    return compute_vtrace(rewards, discounts, values, torch.ones_like(rewards), gae_lambda)


def make_column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def compute_lambda_return(steps, gamma, gae_lambda):
    """Apply the recursive definition to (reward, done flags, final value, next value) `steps`."""
    (reward, done_flags, final_value, next_value), *next_steps = steps
    if done_flags:
        return reward + (gamma * final_value if done_flags == TRUNCATED else 0)
    if not next_steps:
        return reward + gamma * next_value
    next_return = compute_lambda_return(next_steps, gamma, gae_lambda)
    return reward + gamma * ((1 - gae_lambda) * next_value + gae_lambda * next_return)


each_estimator = pytest.mark.parametrize("estimator", [compute_gae, compute_on_policy_vtrace])
derandomized = settings(derandomize=True, deadline=None, max_examples=50, database=None)


@each_estimator
@pytest.mark.parametrize(
    ("done_flags", "expected"),
    [(TRUNCATED, 10), (TERMINATED, 1), (TERMINATED | TRUNCATED, 1), (LIFE_LOST, 1), (0, 91)],
)
def test_only_truncation_bootstraps_from_final_value(estimator, done_flags, expected):
    done_flags = torch.tensor([[done_flags]])
    rewards, discounts = bootstrap_truncations(make_column(1), done_flags, make_column(10), 0.9)
    _, targets = estimator(rewards, discounts, make_column(3, 100), 0.95)
    assert targets.item() == pytest.approx(expected)


@each_estimator
def test_lambda_one_gives_bootstrapped_discounted_return(estimator):
    rewards, discounts = make_column(0, 0, 0, 1), make_column(*[0.5] * 4)
    _, targets = estimator(rewards, discounts, make_column(7, -2, 5, 1, 4), 1.0)
    assert_close(targets, make_column(0.375, 0.75, 1.5, 3))


@each_estimator
def test_value_does_not_propagate_across_truncation(estimator):
    done_flags, final_values = torch.tensor([[0], [TRUNCATED], [0]]), make_column(0, 2, 0)
    rewards, discounts = bootstrap_truncations(make_column(0, 0, 0), done_flags, final_values, 1.0)
    advantages, _ = estimator(rewards, discounts, make_column(2, 2, 50, 50), 1.0)
    assert advantages.flatten().tolist() == [0, 0, 0]


@each_estimator
@derandomized
@given(
    steps=st.lists(st.tuples(FLOATS, DONE_FLAGS, FLOATS, FLOATS), min_size=1, max_size=40),
    gamma=st.floats(0, 1),
    gae_lambda=st.floats(0, 1),
)
def test_targets_equal_lambda_returns_for_any_done_flags(estimator, steps, gamma, gae_lambda):
    columns = (make_column(*values) for values in zip(*steps, strict=True))
    rewards, done_flags, final_values, next_values = columns
    values = torch.cat([make_column(7), next_values])
    rewards, discounts = bootstrap_truncations(rewards, done_flags.byte(), final_values, gamma)
    advantages, targets = estimator(rewards, discounts, values, gae_lambda)
    returns = [compute_lambda_return(steps[t:], gamma, gae_lambda) for t in range(len(steps))]
    expected = make_column(*returns)
    assert_close((targets, advantages), (expected, expected - values[:-1]), atol=1e-3, rtol=1e-5)


@derandomized
@given(length=st.integers(1, 40), gae_lambda=st.floats(0, 1), seed=st.integers(0, 1000))
def test_vtrace_equals_definition(length, gae_lambda, seed):
    torch.manual_seed(seed)
    rewards, values = torch.randn(length, 3).double(), torch.randn(length + 1, 3).double()
    discounts, ratios = 0.9 * (torch.rand(length, 3) > 0.1).double(), torch.randn(length, 3).exp()
    rhos = ratios.clamp(max=1).double()
    expected = values.clone()
    for start in range(length):
        trace = 1
        for t in range(start, length):
            td_error = rewards[t] + discounts[t] * values[t + 1] - values[t]
            expected[start] += trace * rhos[t] * td_error
            trace = trace * discounts[t] * gae_lambda * rhos[t]
    advantages, targets = compute_vtrace(rewards, discounts, values, ratios.double(), gae_lambda)
    assert_close(targets, expected[:-1])
    next_values = torch.lerp(values, expected, gae_lambda)[1:]
    assert_close(advantages, rewards + discounts * next_values - values[:-1])


def test_projection_interpolates_between_atoms_and_clips_to_support():
    probabilities, values = torch.tensor([[0.2, 0.3, 0.5]]), torch.tensor([[-9, 0.5, 2]])
    projected = project_onto_support(probabilities, values, torch.tensor([-2.0, 0, 2]))
    assert_close(projected, torch.tensor([[0.2, 0.3 * 0.75, 0.3 * 0.25 + 0.5]]))
