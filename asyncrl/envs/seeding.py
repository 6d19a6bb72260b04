"""Derives each env's seed from the run's seed."""

import numpy as np

TRAINING_STREAM, EVALUATION_STREAM = range(2)  # independent streams of one seed


def generate_seeds(seed: int, count: int, *stream: int) -> np.ndarray:
    """Return [count] uint64 seeds, independent of those for any other `seed` or `stream`."""
    return np.random.SeedSequence(seed, spawn_key=stream).generate_state(count, np.uint64)


def to_int31_seeds(seeds: np.ndarray) -> list[int]:
    """Keep the top 31 bits of the uint64 `seeds`; many simulators accept no more."""
    return (seeds >> np.uint64(33)).tolist()
