"""A SplitMix64 generator over a state record's `rng` field. It is identical on every device."""

import numpy as np
from numba.extending import register_jitable

from asyncrl.envs.kernels.simulator import Record


@register_jitable
def random_int(env: Record, upper_bound: int) -> int:
    """Return a uniform random integer in [0, upper_bound)."""
    env.rng += np.uint64(0x9E3779B97F4A7C15)
    bits = env.rng
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(((bits >> np.uint64(32)) * np.uint64(upper_bound)) >> np.uint64(32)))


@register_jitable
def shuffle(env: Record, values: np.ndarray) -> None:
    """Permute the 1-D `values` uniformly in place (Fisher-Yates)."""
    for i in range(len(values) - 1, 0, -1):
        j = random_int(env, i + 1)
        values[i], values[j] = values[j], values[i]
