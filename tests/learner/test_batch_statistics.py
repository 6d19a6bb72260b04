from statistics import fmean, pvariance

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.learner.batch_statistics import compute_global_moments
from asyncrl.models.normalizer import RunningMeanStd
from asyncrl.parallel.all_reduce import SingleProcessGroup

BATCHES = st.lists(st.tuples(st.floats(-100, 100), st.booleans()), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(BATCHES, min_size=1, max_size=5))
def test_running_statistics_equal_those_of_valid_samples(batches):
    normalizer = RunningMeanStd(1)
    for batch in batches:
        samples, valid_mask = map(torch.tensor, zip(*batch, strict=True))
        normalizer.update(
            compute_global_moments(SingleProcessGroup(), samples[:, None], valid_mask)
        )
    valid_samples = [sample for batch in batches for sample, is_valid in batch if is_valid]
    expected = (fmean(valid_samples), pvariance(valid_samples)) if valid_samples else (0, 1)
    assert (normalizer.mean.item(), normalizer.variance.item()) == pytest.approx(expected, abs=1e-2)
