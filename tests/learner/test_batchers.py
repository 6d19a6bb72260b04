from functools import partial

from gymnasium import spaces
from helpers import create_test_trainer
from toy_envs import CounterEnv, NoiseEnv

from asyncrl.spec import SKIPPED


def test_rotating_batcher_returns_each_step_once():
    options = {"algo": "a2c", "envs": 6, "rollout": 2, "rotation": 3}
    with create_test_trainer(partial(CounterEnv, 1000), **options) as (learner, sampler):
        batcher, returned_steps = learner.algorithm.batcher, []
        for chunk_count in range(1, 10):
            batcher.add_chunk(sampler.acquire_chunk())
            batch = batcher.get_batch()
            valid = batch.outcomes["done_flags"] & SKIPPED == 0
            assert batch.row_indices.shape == (7, 2)
            assert batch["obs"][-1].tolist() == [[2 * chunk_count]] * 2
            envs, timesteps = batch.row_indices[:-1] % 6, batch["obs"][:-1, :, 0]
            returned_steps += zip(envs[valid].tolist(), timesteps[valid].tolist(), strict=True)
            batcher.release_batch()
        for _ in range(3):  # without a new chunk, as when a worker is slow
            valid_count = (batcher.get_batch().outcomes["done_flags"] & SKIPPED == 0).sum()
            batcher.release_batch()
        assert valid_count == 0
    assert len(set(returned_steps)) == len(returned_steps)
    assert set(returned_steps) >= {(env, timestep) for env in range(6) for timestep in range(14)}


def test_rotating_batcher_passes_only_real_observations_to_normalizer():
    space = spaces.Dict(box=spaces.Box(1000, 1001, (1,)), discrete=spaces.Discrete(3, start=-9))
    with create_test_trainer(partial(NoiseEnv, space), algo="a2c") as (learner, sampler):
        for _ in range(8):
            learner.run_iteration(sampler)
    ((_, normalizer),) = learner.algorithm.actor.model.iterate_normalizers()
    assert normalizer.variance < 0.25
