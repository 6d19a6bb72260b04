"""`asyncrl.fit`: learning, reproducibility, the callback, and the agent that it saves."""

import os
import sys
import traceback
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from helpers import EVERY_BATCH, fit_small_run, load_learner_state, mark_slow, read_metrics
from torch.testing import assert_close
from toy_envs import CounterEnv, NoiseEnv, RecallEnv
from toy_multi_agent_envs import StaggeredAgentsEnv

import asyncrl
from asyncrl.learner.policy_gradient import PolicyGradient
from asyncrl.parallel.supervisor import Abort

PACKAGE_DIRECTORY = Path(asyncrl.__file__).parent


class FinishingWorkerAlgorithm(PolicyGradient):
    """Has a worker whose target returns, and polls it until then in the first update."""

    def gain(self, ratio, advantages):
        while self.supervisor.worker_names:
            self.supervisor.poll_workers()
        return ratio * advantages

    def start_workers(self, supervisor, make_actor):
        self.supervisor = supervisor
        supervisor.start_worker("a worker", abs, -1, on_failure=Abort("{name} {cause}"))


@pytest.mark.parametrize("mode", ["serial", mark_slow("auto"), mark_slow("async")])
def test_fit_learns_cartpole_and_loaded_agent_balances(device, mode):
    run = asyncrl.fit("CartPole-v1", target_return=300, steps=500_000, mode=mode, device=device)
    assert run.stopped_by == "target_return"
    agent, env = asyncrl.load(run.dir), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(150):
        observation, _, terminated, _, _ = env.step(agent.act(observation, greedy=True))
        assert not terminated


def test_loaded_agent_keeps_recurrent_state_until_reset():
    options = {"core": "lstm", "core_size": 16, "envs": 32, "lr": 0.01, "epochs": 2}
    run = fit_small_run(RecallEnv, target_return=0.97, steps=10**5, **options)
    agent = asyncrl.load(run.dir, "best")
    for cue in [0, 1, 1, 0]:
        agent.reset()
        assert [agent.act(observation, greedy=True) for observation in (cue, 2, 2, 2)][-1] == cue


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "MiniGrid-DoorKey-5x5-v0", "Pendulum-v1"])
def test_loaded_agent_uses_spaces_of_original_env(env_id):
    agent, env = asyncrl.load(fit_small_run(env_id, steps=32).dir), gymnasium.make(env_id)
    assert env.action_space.contains(agent.act(env.reset(seed=0)[0]))


def test_loaded_agent_requires_mask_and_reward_that_it_was_trained_with():
    make_env = partial(NoiseEnv, masked="info")
    agent = asyncrl.load(fit_small_run(make_env, previous_reward=True, steps=32).dir)
    env = make_env()
    observation, info = env.reset(seed=0)
    with pytest.raises(ValueError, match="pass info"):
        agent.act(observation)
    observation, reward, _, _, info = env.step(agent.act(observation, info=info))
    with pytest.raises(ValueError, match="pass reward"):
        agent.act(observation, info=info)
    assert info["action_mask"][agent.act(observation, info=info, reward=reward)]


@pytest.mark.parametrize(("mode", "worker_count"), [("serial", 1), mark_slow("sync", 3)])
def test_same_seed_gives_identical_weights(mode, worker_count):
    options = {"mode": mode, "workers": worker_count, "steps": 640, "core": "lstm", "envs": 8}
    first, second, other_seed = (
        load_learner_state(fit_small_run(run_dir=name, seed=seed, **options).dir)
        for name, seed in {"a": 0, "b": 0, "c": 1}.items()
    )
    assert_close(first["model"], second["model"], rtol=0, atol=0)
    assert first["recent_returns"] == second["recent_returns"]
    assert not torch.equal(first["model"]["head.weight"], other_seed["model"]["head.weight"])


def test_reward_clip_does_not_affect_reported_return():
    def make_env():
        env = CounterEnv(3, terminate=True)
        return gymnasium.wrappers.TransformReward(env, lambda reward: 10 * reward)

    assert fit_small_run(make_env, reward_clip=1, gamma=0, steps=64).return_mean == 30
    assert load_learner_state()["model"]["returns.mean"].item() == pytest.approx(1)


def test_callback_receives_every_record_and_can_stop_run():
    records = []

    def collect_record(record):
        records.append(record)
        return record["steps"] == 96 or "only True stops the run"

    run = fit_small_run(CounterEnv, callback=collect_record, **EVERY_BATCH)
    assert (run.stopped_by, run.steps) == ("callback", 96)
    assert records == read_metrics("run")
    assert [record["steps"] for record in records] == [32, 64, 96]


def test_progress_is_saved_when_callback_raises():
    with pytest.raises(ZeroDivisionError):
        fit_small_run(CounterEnv, callback=lambda _: 1 / 0)
    assert not Path("run/summary.json").exists()
    assert load_learner_state()["steps"] == 32


def test_algorithm_worker_may_finish_during_run():
    run = fit_small_run(CounterEnv, algo=f"{__name__}:FinishingWorkerAlgorithm", steps=64)
    assert (run.stopped_by, run.restarts) == ("steps", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("short_log_interval")
def test_one_allowed_core_gives_one_worker_with_one_thread():
    class ThreadCountEnv(CounterEnv):
        def step(self, action):
            *results, _ = super().step(action)
            return *results, {"threads": sys.modules["torch"].get_num_threads()}

    affinity = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {max(affinity)})
        run = fit_small_run(ThreadCountEnv, mode="auto", envs=64, seconds=0.3)
    finally:
        os.sched_setaffinity(0, affinity)
    assert run.config.workers == 1
    records = [record for record in read_metrics("run") if "info/threads" in record]
    assert {record["info/threads"] for record in records} == {1}


@pytest.mark.parametrize(
    ("env_class", "make_env"),
    [
        (CounterEnv, CounterEnv),
        (CounterEnv, lambda: gymnasium.vector.SyncVectorEnv([CounterEnv] * 2)),
        (StaggeredAgentsEnv, StaggeredAgentsEnv),
    ],
    ids=["gymnasium", "vector", "pettingzoo"],
)
def test_at_most_eight_functions_lie_between_fit_and_env_step(env_class, make_env, monkeypatch):
    call_chains, original_step = set(), env_class.step

    def record_call_chain(self, action):
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        codes = codes[: codes.index(asyncrl.fit.__code__)]
        own_codes = [code for code in codes if PACKAGE_DIRECTORY in Path(code.co_filename).parents]
        call_chains.add(tuple(code.co_qualname for code in own_codes))
        return original_step(self, action)

    monkeypatch.setattr(env_class, "step", record_call_chain)
    fit_small_run(make_env, steps=1)
    assert 0 < max(map(len, call_chains)) <= 8, call_chains
