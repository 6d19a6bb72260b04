"""The replay buffer, on envs whose observations identify their steps."""

from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from helpers import create_test_trainer
from toy_envs import CounterEnv, is_first_call

from asyncrl.config import ReplayConfig
from asyncrl.envs.factory import resolve_env
from asyncrl.learner.replay import sum_tree
from asyncrl.learner.replay.buffer import ReplayBuffer
from asyncrl.spec import LIFE_LOST, TERMINATED

GAMMA = 0.5
COLLECT_ONLY_OPTIONS = {"algo": "apex", "replay_warmup": 10**9, "gamma": GAMMA, "replay_size": 160}


def sample_transitions(replay, count=3000):
    uniforms = np.random.default_rng(0).random((1, count))
    return replay.get_transitions(replay.sample_indices(uniforms))


def fill_replay(env, chunk_count=12, **options):
    with create_test_trainer(env, **COLLECT_ONLY_OPTIONS | options) as (learner, sampler):
        for _ in range(chunk_count):
            learner.run_iteration(sampler)
        return learner.algorithm.batcher.replay


@pytest.mark.parametrize(
    ("terminate", "length", "variant"),
    [
        *product([False, True], [1, 5, 8], ["same_step_reset", "next_step_reset"]),
        pytest.param(False, 5, "async", marks=pytest.mark.slow),
    ],
)
def test_n_step_returns_stop_at_episode_end_and_bootstrap_truncations(terminate, length, variant):
    def make_env():
        return CounterEnv(length, terminate=terminate)

    def make_vector_env(num_envs):
        return SyncVectorEnv([make_env] * num_envs, autoreset_mode=AutoresetMode.NEXT_STEP)

    env = make_vector_env if variant == "next_step_reset" else make_env
    mode = "async" if variant == "async" else "serial"
    batch = sample_transitions(fill_replay(env, n_step=3, mode=mode))
    timesteps, next_timesteps = batch.steps["obs"][:, 0], batch.next_observations["obs"][:, 0]
    assert set(timesteps) == set(range(length))
    step_counts = np.round(np.log2(2 / (2 - batch.returns)))  # the terms are 1, 1/2 and 1/4
    # The exceptions are each env's latest steps.
    assert (step_counts == np.minimum(3, length - timesteps)).mean() > 0.9
    terminated = terminate & (timesteps + step_counts == length)
    assert (batch.discounts == np.where(terminated, 0, GAMMA**step_counts)).all()
    assert (next_timesteps == timesteps + step_counts)[~terminated].all()


def test_n_step_returns_do_not_cross_env_restart():
    class FailingEnv(CounterEnv):
        def step(self, action):
            if self.count[0] == 12 and is_first_call():
                raise ZeroDivisionError
            return super().step(action)

    batch = sample_transitions(fill_replay(partial(FailingEnv, 100), chunk_count=3, n_step=3))
    timesteps, step_counts = batch.steps["obs"][:, 0], np.log(batch.discounts) / np.log(GAMMA)
    assert np.allclose(batch.next_observations["obs"][:, 0] - timesteps, step_counts)
    assert len(set(timesteps)) == 16


class NumberedFrameEnv(gymnasium.Env):
    """Each frame contains its episode index and timestep, and noise that is seeded by them."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space, self.episode = spaces.Box(0, 255, shape, np.uint8), 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.timestep = self.episode + 1, 1
        return make_frame(self.observation_space.shape, self.episode, 1), {}

    def step(self, action):
        self.timestep += 1
        done = self.timestep > 3 + self.episode % 7
        frame = make_frame(self.observation_space.shape, self.episode, self.timestep)
        return frame, 1.0, done and self.episode % 2 == 0, done, {}


def make_frame(shape, episode, timestep):
    frame = np.random.default_rng([episode, timestep]).integers(256, size=shape, dtype=np.uint8)
    frame[0, 0], frame[0, 1] = episode, timestep
    return frame


@pytest.mark.parametrize("shape", [(20, 20), (20, 20, 3)])
@pytest.mark.parametrize(("depth", "padding"), [(4, "zero"), (2, "reset")])
def test_frame_stacks_are_deduplicated_and_restored_exactly(shape, depth, padding):
    def make_env():
        return FrameStackObservation(NumberedFrameEnv(shape), depth, padding_type=padding)

    def verify_stack(stack):
        """Compare `stack` with the env's frames, and return its episode and timestep."""
        newest_frame = stack.reshape(20, 20, depth, -1)[:, :, -1]
        episode, timestep = int(newest_frame[0, 0, 0]), int(newest_frame[0, 1, 0])
        timesteps = range(timestep - depth + 1, timestep + 1)
        frames = [make_frame(shape, episode, max(1, t)) for t in timesteps]
        if padding == "zero":
            frames = [frame * (t > 0) for t, frame in zip(timesteps, frames, strict=True)]
        assert np.array_equal(stack, np.dstack(frames))
        return episode, timestep

    replay = fill_replay(make_env, chunk_count=20, n_step=1, replay_size=400)  # it wraps around
    assert replay.nbytes < 1.2 * 400 * np.prod(shape)
    batch = sample_transitions(replay, 400)
    stacks, next_stacks = batch.steps["obs"], batch.next_observations["obs"]
    for stack, next_stack, discount in zip(stacks, next_stacks, batch.discounts, strict=True):
        episode, timestep = verify_stack(stack)
        if discount:
            assert verify_stack(next_stack) == (episode, timestep + 1)


def test_channels_that_are_not_frame_stack_are_restored_exactly():
    class FourChannelEnv(CounterEnv):
        observation_space = spaces.Box(0, 255, (4, 20, 20), np.uint8)

        def make_image(self, timestep):
            channels = np.uint8(10 * timestep + [0, 1, 2, 3])
            return np.ones((4, 20, 20), np.uint8) * channels[:, None, None]

        def reset(self, **arguments):
            return self.make_image(super().reset(**arguments)[0]), {}

        def step(self, action):
            timestep, *outcome = super().step(action)
            return self.make_image(timestep), *outcome

    batch = sample_transitions(fill_replay(partial(FourChannelEnv, 5), n_step=1))
    pixels = batch.steps["obs"][:, 0, 0].astype(int)
    assert (pixels % 10 == [0, 1, 2, 3]).all()
    assert (batch.next_observations["obs"][:, 0, 0] == pixels + 10).all()


def test_million_atari_steps_need_under_8_gb():
    config, spec = ReplayConfig(envs=32, replay_size=10**6), resolve_env("ALE/Pong-v5", {}).spec
    assert 7e9 < ReplayBuffer(config, spec, 32).nbytes < 7.2e9


def create_single_env_replay(rewards, done_flags, **options):
    config = ReplayConfig(envs=1, rollout=len(rewards) - 1, gamma=GAMMA, **options)
    replay, row_count = ReplayBuffer(config, resolve_env(CounterEnv, {}).spec, 1), len(rewards)
    chunk = {
        "obs": np.arange(row_count, dtype="float32").reshape(row_count, 1, 1),
        "action": np.zeros((row_count, 1), int),
        "reward": np.c_[rewards].astype("float32"),
        "done_flags": np.c_[done_flags].astype("uint8"),
    }
    replay.add_steps(np.array([0]), chunk)
    return replay


def test_n_step_returns_stop_at_lost_life_and_clip_rewards():
    done_flags = [TERMINATED, 0, LIFE_LOST, 0]
    replay = create_single_env_replay([0, 5, 5, 5], done_flags, n_step=3, reward_clip=1)
    batch = replay.get_transitions(replay.sample_indices(np.full((1, 3), 0.5)))
    assert batch.returns.tolist() == [1.5, 1, 1]
    assert batch.discounts.tolist() == [0, 0, 0.5]


@pytest.mark.parametrize("exponent", [1, 0.4])
def test_sampling_follows_priorities_with_importance_weights(exponent):
    options = {"priority": 0.5, "importance_exponent": exponent}
    replay = create_single_env_replay([0] * 5, [TERMINATED, 0, 0, 0, 0], **options)
    rows = replay.sample_indices(np.full((1, 4), 0.5))
    replay.update_priorities(rows, np.array([1, 4, 9, 16]) - 1e-3)
    independent_rows = replay.sample_indices(np.random.default_rng(0).random((4000, 1)))
    timesteps = replay.get_observations(independent_rows)["obs"][:, 0].astype(int)
    assert np.bincount(timesteps) / 4000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)
    stratified_batch = sample_transitions(replay, 1000)
    timesteps = stratified_batch.steps["obs"][:, 0].astype(int)
    assert np.bincount(timesteps) == pytest.approx([100, 200, 300, 400], abs=1)
    assert stratified_batch.weights == pytest.approx((2.5 / (timesteps + 1)) ** exponent)


def test_sum_tree_mean_weight_excludes_zeroed_and_repeated_leaves():
    tree = sum_tree.create_tree(5)
    sum_tree.set_leaves(tree, np.array([0, 1, 1, 2, 2, 4]), np.array([1.0, 9, 5, 7, 0, 0]))
    assert sum_tree.get_mean_weight(tree) == 3


def test_sum_tree_never_samples_zero_weight_at_upper_bound():
    tree = sum_tree.create_tree(5)
    sum_tree.set_leaves(tree, np.arange(3), np.array([0.1, 0.2, 0.3]))
    assert sum_tree.sample_leaves(tree, np.array([1.0])).tolist() == [2]
