import numpy as np

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import EVALUATION_STREAM, TRAINING_STREAM, generate_seeds
from asyncrl.spec import allocate_arrays


def test_generate_seeds_is_distinct_across_seeds_and_streams():
    streams = [(TRAINING_STREAM, 0), (TRAINING_STREAM, 4096), (EVALUATION_STREAM,)]
    seeds = np.concatenate(
        [generate_seeds(seed, 8, *stream) for seed in (0, 1) for stream in streams]
    )
    resolved_env = resolve_env("CartPole-v1", {})
    arrays = allocate_arrays(resolved_env.spec.fields, 48)
    resolved_env.backends["gymnasium"](48).reset(seeds, arrays)
    assert len(np.unique(arrays["obs"], axis=0)) == 48
