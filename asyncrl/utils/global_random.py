"""The process-wide generators that an env may draw from instead of its `np_random`."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


def seed_global_generators(seed: int, *, include_torch: bool = False) -> None:
    """Seed `random` and `np.random` and, with `include_torch`, torch if it has been imported."""
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(int(seed)).generate_state(3)
    random.seed(int(python_seed))
    np.random.seed(numpy_seed)
    if include_torch and (torch := sys.modules.get("torch")):
        torch.default_generator.manual_seed(int(torch_seed))


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore `random`, `np.random` and, if it has been imported, torch's CPU generator on exit."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
