"""`CMAState`, with the cmaes package as the reference."""

import numpy as np
import pytest
import torch
from cmaes import CMA

from asyncrl.learner.algorithms.cmaes import CMAState


def sample_noise(sample_count, size):
    return torch.randn(sample_count, size, dtype=torch.float64)


@pytest.mark.parametrize(("sample_count", "size"), [(4, 3), (7, 20), (32, 5), (320, 10)])
def test_update_equals_reference(sample_count, size):
    actual = CMAState(torch.ones(size), 0.5, sample_count)
    reference = CMA(np.ones(size), 0.5, population_size=sample_count)
    samples = actual.sample(sample_noise(sample_count, size))
    actual.update(-samples.norm(dim=1))
    reference.tell([(sample.numpy(), float(sample.norm())) for sample in samples])
    assert actual.mean.numpy() == pytest.approx(reference.mean)
    expected = pytest.approx(reference._sigma**2 * reference._C, rel=1e-5, abs=1e-7)
    assert (actual.sigma**2 * actual.covariance).numpy() == expected


def test_convergence_on_rotated_ellipsoid_matches_reference():
    axes = torch.linalg.qr(sample_noise(8, 8)).Q * torch.logspace(0, 3, 8)

    def compute_cost(points):
        return (torch.as_tensor(points) @ axes).square().sum(-1)

    actual, reference = CMAState(torch.ones(8), 1, 16), CMA(np.ones(8), 1, None, 1, 0, 16)
    generation = 0
    while compute_cost(actual.mean) > 1e-10 and (generation := generation + 1) < 1000:
        actual.update(-compute_cost(actual.sample(sample_noise(16, 8))))
    while compute_cost(reference.mean) > 1e-10:
        samples = [reference.ask() for _ in range(16)]
        reference.tell([(sample, float(compute_cost(sample))) for sample in samples])
    assert generation == pytest.approx(reference.generation, rel=0.2)


@pytest.mark.parametrize("slope", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_samples_stay_finite_with_constant_or_linear_fitness(slope):
    state = CMAState(torch.zeros(3), 1, 32)
    for _ in range(3000):
        samples = state.sample(sample_noise(32, 3))
        state.update(slope * samples.sum(1))
    assert samples.float().isfinite().all()
