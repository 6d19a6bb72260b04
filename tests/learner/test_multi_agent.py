"""The batches of each team's algorithm, when agents join, leave and are inactive."""

from functools import partial

import pytest
import torch
from helpers import create_test_trainer
from torch.testing import assert_close
from toy_multi_agent_envs import NimEnv, StaggeredAgentsEnv

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.multi_agent.teams import MultiAgentOptions
from asyncrl.errors import OptionError
from asyncrl.learner.batchers import Batch
from asyncrl.learner.multi_agent import get_team_weights
from asyncrl.models.multi_policy import assign_self_play_policies
from asyncrl.spec import GLOBAL_STATE, SKIPPED, TERMINATED, TRUNCATED

# The observation, reward and done flags of each action in an episode of `StaggeredAgentsEnv`.
TRAJECTORIES = {
    "active": [(0, 1, 0), (1, 2, 0), (2, 4, 0), (3, 8, 0), (4, 16, 0), (5, 32, TRUNCATED)],
    "idle": [(0, 31, 0), (5, 32, TRUNCATED)],
    "late": [(2, 4, 0), (3, 8 + 16 + 32, TRUNCATED)],
    "early": [(0, 1, 0), (1, 2, 0), (2, 4, 0), (3, 8 + 16 + 32, TERMINATED)],
}


def iterate_team_batches(learner, sampler, count):
    """Yield `count` lists with one batch per team."""
    batcher = learner.algorithm.batcher
    for _ in range(count):
        while batcher.needs_chunk():
            batcher.add_chunk(sampler.acquire_chunk())
        yield batcher.get_batch()
        batcher.release_batch()


def get_valid_steps(batch, *names):
    """Return the observation and the outcome fields `names` of each of the first agent's steps."""
    columns = [batch["obs"][:-1, 0, 0], *(batch.outcomes[name][:, 0].flatten() for name in names)]
    valid_mask = batch.outcomes["done_flags"][:, 0] & SKIPPED == 0
    return list(zip(*(column[valid_mask].tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("rollout", "mode"),
    [(1, "serial"), (4, "serial"), pytest.param(5, "async", marks=pytest.mark.slow)],
)
def test_rewards_while_inactive_go_to_last_action_across_chunks(rollout, mode, device):
    actual = {name: [] for name in TRAJECTORIES}
    options = {"envs": 1, "rollout": rollout, "mode": mode, "device": device}
    with create_test_trainer(StaggeredAgentsEnv, **options) as (learner, sampler):
        for team_batches in iterate_team_batches(learner, sampler, count=20 // rollout):
            for name, batch in zip(TRAJECTORIES, team_batches, strict=True):
                actual[name] += get_valid_steps(batch, "reward", "done_flags")
    for name, expected in TRAJECTORIES.items():
        assert actual[name][: 3 * len(expected)] == 3 * expected


def test_final_observation_is_per_agent():
    options = {"envs": 1, "rollout": 9, "algo": "apex"}
    with create_test_trainer(StaggeredAgentsEnv, **options) as (learner, sampler):
        final_observations = []
        for batch in next(iterate_team_batches(learner, sampler, count=1)):
            steps = get_valid_steps(batch, "done_flags", "final_obs")
            final_observations.append([final for _, flags, final in steps if flags == TRUNCATED])
    assert final_observations == [[6], [6], [4], []]


def test_state_is_frozen_while_inactive_and_central_critic_reads_global_state(device):
    options = {"core": "lstm", "critic": "central", "previous_action": True, "device": device}
    options |= {"envs": 2, "rollout": 7}
    with create_test_trainer(StaggeredAgentsEnv, **options) as (learner, sampler):
        model = learner.algorithm.actor.policies[0][1].model
        for _, idle_batch, *_ in iterate_team_batches(learner, sampler, count=3):
            steps = Batch(idle_batch.storage, idle_batch.row_indices[:3]).gather(idle_batch.storage)
            outputs, values = model.unroll(steps, 3)
            assert_close(model.distribution.evaluate(outputs, steps)[0], steps["log_prob"])
            assert_close(values, steps["value"])
            assert_close(steps[GLOBAL_STATE], steps["obs"] + 100)
            if steps["obs"][0] == 0:
                steps["obs"][-2:], steps[GLOBAL_STATE][-2:], steps["done_flags"][-2:] = 6, 106, 0
                assert_close(model.unroll(steps, 3)[1][-2:], steps["final_value"][-2:])
        steps[GLOBAL_STATE] -= 100
        other_outputs, other_values = model.unroll(steps, 3)
        steps[GLOBAL_STATE] += 100
        assert torch.equal(other_outputs, model.unroll(steps, 3)[0])
        assert not torch.equal(other_values, model.unroll(steps, 3)[1])


@pytest.mark.parametrize("advantage", ["gae", "vtrace"])
def test_padding_rows_affect_no_loss_or_statistic(advantage):
    def train_with_padding_offset(offset):
        options = {"rollout": 4, "advantage": advantage, "core": "lstm"}
        with create_test_trainer(StaggeredAgentsEnv, **options) as (learner, sampler):
            for team_batches in iterate_team_batches(learner, sampler, count=4):
                for batch in team_batches:
                    padding_rows = batch.row_indices[1:][batch["done_flags"][1:] & SKIPPED > 0]
                    for name in "obs", "reward", "value", "log_prob":
                        batch.storage[name][padding_rows] += offset
                learner.algorithm.update(team_batches, steps=0)
            return learner.state_dict()["model"]

    assert_close(train_with_padding_offset(7), train_with_padding_offset(0))


def test_learner_counts_agent_decisions_and_averages_agent_returns():
    with create_test_trainer(StaggeredAgentsEnv, envs=2, rollout=6) as (learner, sampler):
        learner.run_iteration(sampler)
        assert learner.steps == 2 * sum(map(len, TRAJECTORIES.values()))
        assert list(learner.episodes.recent_returns) == [63, 63]


def test_team_without_steps_in_batch_is_unchanged():
    options = {"rollout": 2, "recenter_returns": True}
    with create_test_trainer(StaggeredAgentsEnv, **options) as (learner, sampler):
        states = []
        for _ in range(3):  # late_0 has an outcome in the second batch, and none in the third
            learner.run_iteration(sampler)
            states.append(get_team_weights(learner.state_dict()["model"], 2))
    assert states[1]["returns.mean"] != 0
    assert_close(states[2], states[1], rtol=0, atol=0)


def test_self_play_snapshots_act_but_are_not_trained():
    options = {"self_play": 4, "self_play_steps": 1, "envs": 4, "rollout": 8, "lr": 0.01}
    with create_test_trainer(NimEnv, **options) as (learner, sampler):
        for (batch,) in iterate_team_batches(learner, sampler, count=1):
            has_steps = (batch.outcomes["done_flags"] & SKIPPED == 0).any(0).view(4, 2)
        assert has_steps.tolist() == [[True, True], [True, False], [True, True], [False, True]]
        versions, untrained = [], learner.state_dict()["model"]["4.0.head.weight"]
        for _ in range(6):
            learner.run_iteration(sampler)
            versions.append(learner.state_dict()["model"]["0.0.head.weight"])
        weights = learner.state_dict()["model"]
    assert torch.equal(weights["4.0.head.weight"], untrained)
    for slot, version in {1: 5, 2: 2, 3: 4}.items():  # the first update stores no snapshot
        assert torch.equal(weights[f"{slot}.0.head.weight"], versions[version])


def test_self_play_pairs_every_side_with_every_snapshot():
    policy_indices = assign_self_play_policies(resolve_env(NimEnv, {}).spec, 12, 3)
    assert not policy_indices[::2].any()
    assert sorted(policy_indices[1::2].tolist()) == [[0, 1], [0, 2], [0, 3], [1, 0], [2, 0], [3, 0]]


def test_teams_option_groups_agents_by_name_and_space():
    def get_team_sizes(env, teams):
        spec = resolve_env(env, {}, MultiAgentOptions(teams=teams)).spec
        return {team.name: len(team.agents) for team in spec.teams}

    get_tag_teams = partial(get_team_sizes, "mpe/simple_tag-v4")
    assert get_tag_teams("named") == {"adversary": 3, "agent": 1}
    assert list(get_tag_teams("each")) == ["adversary_0", "adversary_1", "adversary_2", "agent_0"]
    assert get_team_sizes(StaggeredAgentsEnv, "one") == {"all": 4}
    with pytest.raises(OptionError, match="adversary_0 and agent_0 differ"):
        get_tag_teams("one")
