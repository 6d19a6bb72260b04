"""Several learners, in shared memory and on torch.distributed."""

from pathlib import Path

import gymnasium
import pytest
import torch
from helpers import (
    ASYNC_FLAGS,
    CARTPOLE_FLAGS,
    fit_small_run,
    list_session_processes,
    list_workers,
    load_learner_state,
    read_metrics,
    start_command,
    wait_for_exit,
    wait_for_training,
    wait_until,
)
from torch.testing import assert_close
from toy_envs import CounterEnv

import asyncrl


@pytest.mark.parametrize("count_option", ["workers", "learners"])
def test_ranks_make_same_update_as_one_learner_with_whole_batch(count_option):
    class SingleActionEnv(CounterEnv):  # so that both runs collect the same steps
        action_space = gymnasium.spaces.Discrete(1)

        def reset(self, **arguments):
            observation, info = super().reset(**arguments)
            self.length = self.np_random.integers(2, 9)
            return observation, info

    options = {"steps": 200, "envs": 5, "minibatch": 40, "core": "lstm", "lr": 0.01}
    fit_small_run(SingleActionEnv, run_dir="serial", **options)
    fit_small_run(SingleActionEnv, run_dir="parallel", mode="sync", **options | {count_option: 2})
    actual, expected = load_learner_state("parallel"), load_learner_state("serial")
    assert_close(actual["model"], expected["model"], rtol=1e-4, atol=1e-4)
    assert (actual["steps"], actual["recent_returns"]) == (200, expected["recent_returns"])


@pytest.mark.slow
def test_learner_restarts_its_workers_but_its_own_failure_ends_run():
    Path("run/.learners-stale").mkdir(parents=True)
    with start_command("train", f"{CARTPOLE_FLAGS} {ASYNC_FLAGS} --learners 2") as process:
        wait_for_training()
        members = list_session_processes(process)
        hosts = {socket.laddr.ip for member in members for socket in member.net_connections()}
        assert hosts == {"127.0.0.1"}
        second_learner = list_workers(process)[1]
        list_workers(second_learner)[1].kill()
        wait_until(lambda: read_metrics("run")[-1]["restarts"])
        steps = read_metrics("run")[-1]["steps"]
        wait_until(lambda: read_metrics("run")[-1]["steps"] > steps)
        second_learner.kill()
        status, output = wait_for_exit(process)
    assert status == 1
    assert "Restarting rollout worker 0 of learner 1, which was killed by SIGKILL" in output
    assert "cannot continue without learner 1, which was killed by SIGKILL" in output
    assert "Traceback" not in output
    assert load_learner_state()["steps"] == read_metrics("run")[-1]["steps"] > steps
    assert not list(Path("run").glob(".learners-*"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("env", "target"), [("CartPole-v1", 200), ("MiniGrid-Empty-5x5-v0", 0.8)])
def test_learners_on_two_gpus_reach_target_return(env, target):
    run = asyncrl.fit(env, learners=2, target_return=target, seconds=120)
    assert run.stopped_by == "target_return"
