"""MuZero's targets, reanalysis and end-to-end training."""

import re
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformReward
from helpers import create_test_trainer, list_workers, wait_until
from torch.utils._pytree import tree_map
from toy_envs import CounterEnv, NoiseEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export
from asyncrl.sampler import batched_inference

OPTIONS = {"algo": "muzero", "simulations": 4, "unroll": 3, "minibatch": 32, "replay_size": 400}
COLLECT_ONLY_OPTIONS = OPTIONS | {"replay_warmup": 10**9}
TRAINING_OPTIONS = OPTIONS | {"replay_warmup": 0}


class TwoDigitEnv(gymnasium.Env):
    """Shows the step index and the correct action, and rewards two correct actions in a row."""

    observation_space, action_space = spaces.MultiDiscrete([2, 2]), spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.array([0, self.np_random.integers(2)])
        return self.observation, {}

    def step(self, action):
        is_last, is_correct = self.observation[0] == 1, action == self.observation[1]
        self.observation = np.array([1, self.np_random.integers(2)])
        reward, terminated = self.reward * (is_last and is_correct), is_last or not is_correct
        return self.observation, reward, bool(terminated), False, {}


def run_iterations(learner, sampler, count):
    for _ in range(count):
        learner.run_iteration(sampler)


def fit_muzero(env, **options):
    defaults = {"envs": 16, "rollout": 4, "hidden": (32,), "lr": 0.01, "mode": "serial"}
    return asyncrl.fit(env, run_dir="run", **TRAINING_OPTIONS | defaults | options)


@pytest.mark.parametrize("next_step_reset", [False, True])
@pytest.mark.parametrize("terminate", [False, True])
def test_targets_absorb_at_termination_and_bootstrap_at_truncation(terminate, next_step_reset):
    def make_env():
        return TransformReward(CounterEnv(3, terminate=terminate), lambda reward: 50 * reward)

    def make_vector_env(num_envs):
        return SyncVectorEnv([make_env] * num_envs, autoreset_mode=AutoresetMode.NEXT_STEP)

    options = COLLECT_ONLY_OPTIONS | {"gamma": 0.5, "n_step": 3, "reanalysis": 0, "rollout": 12}
    env = make_vector_env if next_step_reset else make_env
    with create_test_trainer(env, **options) as (learner, sampler):
        run_iterations(learner, sampler, 3)
    algorithm = learner.algorithm
    support, target_model = algorithm.actor.model.value_support, algorithm.parts["target"].model
    target_model.value_support.decode_values = lambda logits: torch.full(logits.shape[:-1], 8.0)
    batch = tree_map(torch.from_numpy, algorithm.sample_batch(4)[1])
    targets = algorithm.compute_targets(batch._replace(returns=batch.returns / 50))
    timesteps = targets.first_observations["obs"] + torch.arange(4)
    assert set(timesteps[:, 0].tolist()) == {0, 1, 2}
    remaining_steps = (3 - timesteps).clamp(min=0)
    values = 2 * (1 - 0.5**remaining_steps) + (0 if terminate else 8 * 0.5**remaining_steps)
    expected = support.squash(torch.stack([(timesteps <= 3).float(), values], 2))
    expected_mask = torch.stack([(timesteps <= 3) & (torch.arange(4) > 0), timesteps < 3], 2)
    expected_mask[:, 1:] |= terminate
    assert algorithm.reward_scale.value == pytest.approx(50)
    assert torch.equal(targets.valid_mask, expected_mask)
    assert torch.allclose(targets.rewards_and_values[expected_mask], expected[expected_mask])
    assert torch.allclose(targets.policies.sum(2), (timesteps < 3).float())


def test_reanalysis_updates_its_fraction_of_each_minibatch_and_obeys_masks():
    options = COLLECT_ONLY_OPTIONS | {"reanalysis": 0.25, "replay_size": 4000}
    with create_test_trainer(partial(NoiseEnv, masked="info"), **options) as (learner, sampler):
        run_iterations(learner, sampler, 30)
    model = learner.algorithm.actor.model
    model.heads.bias.data[-4:] = torch.tensor([0.0, 20, 40, 60])  # the initial policy is uniform
    _, sequences = learner.algorithm.sample_batch(2)
    policies, masks = sequences.steps["policy"], sequences.first_observations["obs.action_mask"]
    is_updated = (policies.max(2) > 0.99).all(1).reshape(2, 32)
    assert is_updated[:, :8].all()
    assert is_updated[:, 8:].mean() < 0.2
    assert not policies[:, 0][~masks].any()


def test_update_targets_ignores_overwritten_rows():
    uniforms = np.full((1, 400), 0.5)
    with create_test_trainer(NoiseEnv, **COLLECT_ONLY_OPTIONS) as (learner, sampler):
        run_iterations(learner, sampler, 12)
        replay = learner.algorithm.batcher.replay
        rows, insertion_id = np.unique(replay.sample_indices(uniforms)), replay.insertion_id
        run_iterations(learner, sampler, 6)
        assert 0.3 < replay.is_unchanged(rows, insertion_id).mean() < 0.7
        run_iterations(learner, sampler, 7)
    replay.update_targets(rows, {"policy": np.zeros((len(rows), 4))}, insertion_id)
    policies = replay.get_transitions(replay.sample_indices(uniforms)).steps["policy"]
    assert np.allclose(policies.sum(1), 1)


def test_reanalysis_worker_supplies_minibatches():
    options = TRAINING_OPTIONS | {"reanalysis_workers": 1, "replay_ratio": 1}
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        wait_until(
            lambda: learner.run_iteration(sampler) or learner.metrics["reanalysis_by_workers"]
        )
        _, sequences = learner.algorithm.sample_batch(4)
    assert np.allclose(sequences.steps["policy"].sum(2), 1)


@pytest.mark.slow
def test_reanalysis_worker_is_restarted_after_any_number_of_failures(capsys):
    options = TRAINING_OPTIONS | {"reanalysis_workers": 1, "stall_seconds": 1, "replay_ratio": 1}
    ignored_workers = set(list_workers())
    with create_test_trainer(NoiseEnv, **options) as (learner, sampler):
        reanalyzer = learner.algorithm._reanalyzer

        def list_new_workers():
            return set(list_workers()) - ignored_workers

        def train_until(condition):
            wait_until(lambda: learner.run_iteration(sampler) or condition())

        train_until(lambda: reanalyzer.delegated_count)
        for signal_number in [signal.SIGSTOP, *[signal.SIGKILL] * 4]:
            (worker,) = list_new_workers()
            worker.send_signal(signal_number)
            ignored_workers.add(worker)
            train_until(list_new_workers)
        threshold = reanalyzer.delegated_count + 16  # two requests of the first worker may remain
        train_until(lambda: reanalyzer.delegated_count > threshold)
        assert 0 < learner.metrics["reanalysis_by_workers"] < 1
    output = capsys.readouterr().out  # the test supervisor prints each `WorkerFailure`
    assert re.search(r"was unresponsive.*reanalysis process 0", output)
    assert re.search(r"was killed by SIGKILL.*reanalysis process 4", output)


@pytest.mark.parametrize(("reward", "search"), [(1e-4, "gumbel"), (1e5, "puct")])
def test_training_is_invariant_to_reward_scale(reward, search, device):
    options = {"search": search, "device": device, "steps": 20_000}
    run = fit_muzero(partial(TwoDigitEnv, reward), target_return=0.8 * reward, **options)
    assert run.stopped_by == "target_return"


@pytest.mark.slow
def test_parallel_run_resumes_and_agent_searches_but_export_does_not():
    import onnxruntime

    options = {"mode": "sync", "workers": 2, "device": "cpu", "steps": 20_000}
    run = fit_muzero(TwoDigitEnv, target_return=0.95, **options)
    assert (run.stopped_by, run.restarts) == ("target_return", 0)
    version = RunDirectory("run").load().learner["version"]
    resume_options = {"steps": run.steps + 256, "mode": "serial", "workers": 1, "simulations": 8}
    asyncrl.fit(TwoDigitEnv, run_dir="run", **resume_options)
    assert RunDirectory("run").load().learner["version"] > version
    assert evaluate("run", 20, env=TwoDigitEnv, greedy=True).return_mean == 1

    export("run", "policy.onnx", env=TwoDigitEnv)
    observations = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    assert actions.tolist() == [0, 1, 0, 1]

    agent = asyncrl.load("run")
    heads = agent._actor.model.heads
    heads.weight.data[-2:], heads.bias.data[-2:] = 0, 0  # with a uniform prior, search must decide
    assert [agent.act(observation, greedy=True) for observation in observations[2:]] == [0, 1]


def test_actor_that_waits_for_device_is_not_captured(monkeypatch):
    def create_failing_graph(*_):
        return lambda _: pytest.fail("the actor was called through a CUDA graph")

    monkeypatch.setattr(batched_inference, "HostInference", batched_inference.DeviceInference)
    monkeypatch.setattr(batched_inference, "CudaGraphFunction", create_failing_graph)
    env = partial(NoiseEnv, masked="info")
    with create_test_trainer(env, **TRAINING_OPTIONS) as (learner, sampler):
        run_iterations(learner, sampler, 2)
    assert learner.algorithm.version > 0


def test_training_supports_images_with_masks(device):
    env = partial(NoiseEnv, spaces.Box(0, 255, (4, 24, 24), np.uint8), masked="info")
    with create_test_trainer(env, **TRAINING_OPTIONS, device=device) as (learner, sampler):
        run_iterations(learner, sampler, 3)
    assert learner.algorithm.version > 0


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "muzero needs a single discrete action; use sac"),
        ("CartPole-v1", {"simulations": 1}, "at least 2"),
        ("CartPole-v1", {"reanalysis": 0, "reanalysis_workers": 1}, "a positive --reanalysis"),
    ],
)
def test_resolve_config_rejects_unsupported_options(env, options, message):
    with pytest.raises(asyncrl.OptionError, match=message):
        asyncrl.fit(env, algo="muzero", device="cpu", **options)
