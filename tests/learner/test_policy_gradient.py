import math
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium import spaces
from helpers import create_test_trainer
from torch.testing import assert_close
from toy_envs import CounterEnv, NoiseEnv, RecallEnv

from asyncrl.config import Config
from asyncrl.envs.factory import resolve_env
from asyncrl.learner.algorithms.appo import Appo
from asyncrl.learner.batchers import Batch
from asyncrl.spec import SKIPPED, TERMINATED


def compute_max_log_prob_error(learner, chunk):
    """Compare the learner's log-probabilities with those that the actor recorded."""
    model, batch = learner.algorithm.actor.model, Batch(chunk.storage, chunk.row_indices[:-1])
    steps = batch.gather(chunk.storage)
    outputs, _ = model.unroll(steps, len(batch.row_indices))
    log_probs, _ = model.distribution.evaluate(outputs, steps)
    return (log_probs - steps["log_prob"]).abs().max().item()


@pytest.mark.parametrize("core", ["lstm", "gru", "none"])
@pytest.mark.parametrize("masked", [None, "observation", "info"])
@pytest.mark.parametrize("normalize", [True, False])
def test_unroll_reproduces_behavior_log_probs(device, core, masked, normalize):
    options = {"core": core, "normalize_observations": normalize, "device": device, "lr": 0.03}
    options |= {"previous_action": normalize, "previous_reward": normalize}
    with create_test_trainer(partial(NoiseEnv, masked=masked), **options) as (learner, sampler):
        for _ in range(3):  # change the weights and the normalizers from their initial values
            learner.run_iteration(sampler)
        for _ in range(6):
            chunk = sampler.acquire_chunk()
            assert compute_max_log_prob_error(learner, chunk) < 1e-5
            chunk.release()


class NestedMaskEnv(NoiseEnv):
    """Has random, often all-false masks on a nested action. Each component that is 0 rewards 1."""

    def __init__(self):
        actions = spaces.Dict(a=spaces.MultiDiscrete([2, 4]), b=spaces.Tuple([spaces.Discrete(3)]))
        super().__init__(actions=actions)

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        return observation, self.sample_mask_info()

    def step(self, action):
        assert self.action_space.contains(action)
        components = [*action["a"], *action["b"]]
        for component, mask in zip(components, np.split(self.nested_mask, [2, 6]), strict=True):
            assert mask[component] or not mask.any()
        observation, terminated = self.observation_space.sample(), self.np_random.random() < 0.1
        return observation, components.count(0), terminated, False, self.sample_mask_info()

    def sample_mask_info(self):
        self.nested_mask = self.np_random.random(9) < 0.5
        return {"action_mask": self.nested_mask}


@pytest.mark.parametrize(
    ("core", "critic"),
    [
        ("lstm", "separate"),
        ("none", "shared"),
        pytest.param("lstm", "shared", marks=pytest.mark.slow),
        pytest.param("none", "separate", marks=pytest.mark.slow),
    ],
)
def test_update_learns_with_masks_on_nested_actions(device, core, critic):
    options = {"core": core, "critic": critic, "previous_action": True, "device": device}
    options |= {"envs": 32, "lr": 0.02, "gamma": 0.0}
    with create_test_trainer(NestedMaskEnv, **options) as (learner, sampler):
        for _ in range(20):
            learner.run_iteration(sampler)
        chunk = sampler.acquire_chunk()
        assert compute_max_log_prob_error(learner, chunk) < 1e-4
        batch = Batch.from_chunks([chunk])
        is_allowed = batch["obs.action_mask"][..., 6]
        assert (batch["action.b.0"][is_allowed] == 0).float().mean() > 0.9


def test_constructor_and_load_state_dict_make_no_all_reduce():
    peers, spec = Mock(rank=1, world_size=2), resolve_env(NoiseEnv, {}).spec
    algorithm = Appo(Config(device="cpu", encoder="mlp"), spec, peers, env_count=2)
    algorithm.load_state_dict(algorithm.state_dict())
    peers.sum.assert_not_called()


def test_final_value_uses_separate_critic_state_from_before_reset(device):
    options = {"core": "lstm", "critic": "separate", "device": device}
    with create_test_trainer(partial(CounterEnv, length=3), **options) as (learner, sampler):
        model, batch = learner.algorithm.actor.model, Batch.from_chunks([sampler.acquire_chunk()])
        steps = Batch(batch.storage, batch.row_indices[:4]).gather(batch.storage)
        steps["obs"][-4:], steps["done_flags"][-4:] = 3, 0  # as if the episode had continued
        values = model.unroll(steps, 4)[1].view(4, -1)
        assert_close(batch["value"][:3], values[:3])
        assert_close(batch["final_value"][3], values[3])


def test_update_changes_normalizers_only_after_training():
    with create_test_trainer(NoiseEnv, core="lstm", minibatch=32, lr=0.03) as (learner, sampler):
        for _ in range(3):
            learner.run_iteration(sampler)
            assert learner.metrics["kl"] < 1e-9
        ((_, normalizer),) = learner.algorithm.actor.model.iterate_normalizers()
        assert normalizer.count[0] == 96
        assert normalizer.mean.mean() == pytest.approx(22.5, abs=3)


@pytest.mark.parametrize("advantage", ["gae", "vtrace"])
@pytest.mark.parametrize("core", ["lstm", "none"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (4, 1, 1), (4, 8, 8)], ids=str)
def test_update_is_finite_with_one_sample_or_equal_advantages(advantage, core, sizes):
    options = dict(zip(["envs", "rollout", "minibatch"], sizes, strict=True))
    env = partial(CounterEnv, length=1, terminate=True)  # all steps are identical
    with create_test_trainer(env, advantage=advantage, core=core, **options) as (learner, sampler):
        for _ in range(3):
            learner.run_iteration(sampler)
        assert all(weight.isfinite().all() for weight in learner.state_dict()["model"].values())


@pytest.mark.parametrize("advantage", ["gae", "vtrace"])
@pytest.mark.parametrize(("terminate", "expected"), [(True, 1), (False, 2)])
def test_values_converge_to_return_with_and_without_truncation(advantage, terminate, expected):
    class ConstantObservationEnv(CounterEnv):
        def step(self, action):
            observation, *outcome = super().step(action)
            return 0 * observation, *outcome

    env = partial(ConstantObservationEnv, length=1, terminate=terminate)
    options = {"gamma": 0.5, "advantage": advantage, "lr": 0.01, "epochs": 4}
    with create_test_trainer(env, **options) as (learner, sampler):
        for _ in range(60):
            learner.run_iteration(sampler)
        values = Batch.from_chunks([sampler.acquire_chunk()])["value"]
        assert values.mean().item() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("core", "advantage", "critic", "expected_return"),
    [
        ("lstm", "gae", "shared", 1),
        ("gru", "vtrace", "shared", 1),
        pytest.param("lstm", "gae", "separate", 1, marks=pytest.mark.slow),
        pytest.param("none", "gae", "shared", 0.5, marks=pytest.mark.slow),
    ],
)
def test_recall_task_needs_recurrent_core(device, core, advantage, critic, expected_return):
    options = {"envs": 32, "core_size": 16, "minibatch": 128, "lr": 0.01, "device": device}
    options |= {"core": core, "advantage": advantage, "critic": critic}
    with create_test_trainer(RecallEnv, **options) as (learner, sampler):
        for _ in range(100):
            learner.run_iteration(sampler)
        assert learner.episodes.return_mean == pytest.approx(expected_return, abs=0.15)


@pytest.mark.parametrize("skipped", [0, SKIPPED])
def test_loss_terms_equal_analytic_values(skipped):
    """One-step episodes with reward 1, a value of 0.25, and a uniform policy over three actions."""
    env = partial(CounterEnv, length=1, terminate=True)
    with create_test_trainer(env, minibatch=32, normalize_returns=False) as (learner, sampler):
        head = learner.algorithm.actor.model.head
        head.weight.data.zero_()
        head.bias.data[-1] = 0.25
        batch = Batch.from_chunks([sampler.acquire_chunk()])
        batch.storage["done_flags"][batch.row_indices[::2]] |= skipped
        metrics = learner.algorithm.update(batch, 0)
        assert metrics["value_loss"] == pytest.approx(0.75**2)
        assert metrics["entropy"] == pytest.approx(math.log(3))


def test_clipped_ratios_have_no_policy_gradient():
    options = {"minibatch": 32, "entropy": 0.0, "value_weight": 0.0, "gamma": 0.0}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        before = learner.state_dict()["model"]["head.weight"]
        batch = Batch.from_chunks([sampler.acquire_chunk()])
        advantages = batch["reward"][1:] - batch["value"][:-1]
        # Set the ratio to e where the advantage is positive, and to 1/e where it is negative.
        batch.storage["log_prob"][batch.row_indices[:-1]] -= (advantages - advantages.mean()).sign()
        learner.algorithm.update(batch, 0)
        assert_close(learner.state_dict()["model"]["head.weight"], before, rtol=0, atol=0)


def update_with_skipped_step(offset, **options):
    """Episodes end at timestep 3 and reset at timestep 4. `offset` is added to the step between."""
    options |= {"normalize_observations": False, "minibatch": 16}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        batch = Batch.from_chunks([sampler.acquire_chunk()])
        storage, rows = batch.storage, batch.row_indices
        storage["done_flags"][rows[3]] = TERMINATED
        storage["done_flags"][rows[4]] = TERMINATED | SKIPPED
        storage["reward"][rows[4]] += offset
        for name in "obs", "value", "log_prob":
            storage[name][rows[3]] += offset
        return learner.algorithm.update(batch, 0), learner.algorithm.state_dict()


@pytest.mark.parametrize("advantage", ["gae", "vtrace"])
@pytest.mark.parametrize("core", ["lstm", "none"])
def test_skipped_step_affects_no_loss_or_statistic(device, advantage, core):
    options = {"advantage": advantage, "core": core, "device": device}
    metrics, state = update_with_skipped_step(0, **options)
    assert_close(update_with_skipped_step(-3, **options), (metrics, state))
    assert state["advantages"]["count"] == state["model"]["returns.count"] == 28


def test_batch_of_only_skipped_steps_changes_no_weight():
    with create_test_trainer(NoiseEnv, normalize_observations=False) as (learner, sampler):
        before, batch = learner.state_dict()["model"], Batch.from_chunks([sampler.acquire_chunk()])
        batch.storage["done_flags"][:] = TERMINATED | SKIPPED
        assert learner.algorithm.update(batch, 0) == {}
        assert_close(learner.state_dict()["model"], before)


@pytest.mark.parametrize(("lr", "factor"), [(1e-6, 10), (1e-1, 0.01)])
def test_kl_schedule_adapts_lr_to_target(lr, factor):
    options = {"lr": lr, "lr_schedule": "kl", "kl_target": 1e-6, "epochs": 4}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        for _ in range(15):
            learner.run_iteration(sampler)
        assert learner.metrics["lr"] == pytest.approx(lr * factor)


def make_image_space(*shape, dtype="uint8"):
    return spaces.Box(0, 255, shape, dtype)


@pytest.mark.parametrize(
    ("observations", "actions", "options"),
    [
        (make_image_space(24, 32, 3), spaces.Discrete(3, start=-1), {"encoder": "impala"}),
        (
            make_image_space(2, 38, 38),
            spaces.MultiDiscrete([2, 5], start=[1, -2]),
            {"encoder": "nature"},
        ),
        (make_image_space(21, 21), spaces.MultiBinary(3), {"encoder": "resnet", "core": "gru"}),
        (make_image_space(24, 24, 1, dtype="float64"), spaces.Box(-2, 7, (2, 3)), {}),
        (
            make_image_space(150, 200, 2, dtype="float32"),
            spaces.Discrete(2),
            {"critic": "separate"},
        ),
        (spaces.MultiDiscrete([10**9, 3]), spaces.Discrete(2), {}),
        (make_image_space(24, 24, 1), spaces.Box(0, 9, (), int), {"encoder": "mlp"}),
        (
            spaces.Dict(
                image=make_image_space(24, 24, 3),
                nested=spaces.Tuple([spaces.Discrete(4, start=2), spaces.Box(-1, 1, (3,))]),
                text=spaces.Text(5),
            ),
            spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, math.inf, (2,))])),
            {"previous_action": True},
        ),
    ],
)
def test_update_supports_any_space_with_valid_actions(device, observations, actions, options):
    env = partial(NoiseEnv, observations, actions)
    with create_test_trainer(env, device=device, **options) as (learner, sampler):
        for _ in range(4):
            learner.run_iteration(sampler)
        assert learner.steps == 128
        assert compute_max_log_prob_error(learner, sampler.acquire_chunk()) < 1e-4
