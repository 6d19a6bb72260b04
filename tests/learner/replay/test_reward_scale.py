"""The unit of off-policy values."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asyncrl.config import ReplayConfig
from asyncrl.learner.replay.reward_scale import RewardScale
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.spec import SKIPPED, TERMINATED


def add_rewards(scale, rewards, done_flags=None, peers=None):
    """Add the steps of one env, and update `scale`."""
    flags = np.zeros(len(rewards)) if done_flags is None else done_flags
    scale.add_rewards(np.array([0]), np.c_[rewards].astype("f4"), np.c_[flags].astype("u1"))
    scale.update(peers or SingleProcessGroup())


def test_scale_is_rms_of_clipped_nonzero_unskipped_rewards():
    scale = RewardScale(ReplayConfig(normalize_rewards=True, reward_clip=7), 1)
    add_rewards(scale, [0, 0])
    assert scale.value == 1
    add_rewards(scale, [0, -1, 3], [0, 0, TERMINATED | SKIPPED])
    add_rewards(scale, [100, 0])
    assert scale.value == pytest.approx(math.sqrt((1 + 49) / 2))


@pytest.mark.parametrize("gamma", [0, 0.9, 0.999, 1])
@pytest.mark.parametrize("seed", range(5))
def test_scaled_returns_never_exceed_max_value(gamma, seed):
    rng = np.random.default_rng(seed)
    rewards = rng.pareto(1, 400) * (rng.random(400) < rng.random())
    done_flags = TERMINATED * (rng.random(400) < 0.01)
    scale = RewardScale(ReplayConfig(normalize_rewards=True, gamma=gamma), 1, 10, min_scale=0)
    for start in range(0, 400, 16):
        add_rewards(scale, rewards[start : start + 16], done_flags[start : start + 16])
    returns = [0.0]
    for reward, flags in zip(rewards[::-1], done_flags[::-1], strict=True):
        returns.append(reward + (0 if flags else gamma * returns[-1]))
    assert 2.5 < max(returns) / scale.value < 10.001


def test_scale_combines_ranks_and_survives_checkpoint():
    config = ReplayConfig(normalize_rewards=True, gamma=0)
    other_rank = torch.tensor([1.0, 7, 49, 0, 7])  # one reward of 7
    peers = SimpleNamespace(rank=0, world_size=2, sum=lambda tensor: tensor.add_(other_rank))
    for max_value, expected in (math.inf, 5), (0.5, 14):
        scale, restored = RewardScale(config, 1, max_value), RewardScale(config, 1, max_value)
        add_rewards(scale, [1], peers=peers)
        restored.load_state_dict(scale.state_dict())
        assert scale.value == restored.value == pytest.approx(expected)


def test_fixed_support_warns_once_when_returns_exceed_it(caplog):
    scale = RewardScale(ReplayConfig(normalize_rewards=False, gamma=1), 1, max_value=10)
    warning_counts = []
    for _ in range(3):
        add_rewards(scale, [1] * 8)
        warning_counts.append(caplog.text.count("Values are clipped to 10"))
    assert (warning_counts, scale.value, scale.state_dict()) == ([0, 1, 1], 1, {})
