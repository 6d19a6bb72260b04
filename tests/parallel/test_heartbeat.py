import time

from helpers import fit_small_run
from toy_envs import CounterEnv

from asyncrl.parallel.heartbeat import HeartbeatMonitor


def test_monitor_does_not_count_suspended_time(monkeypatch):
    seconds = iter([0, 3600, *range(3601, 3620)])
    monkeypatch.setattr(time, "monotonic", lambda: next(seconds))
    monitor = HeartbeatMonitor([7, True], timeout_seconds=5)
    assert [bool(monitor.check_timeout()) for _ in range(6)] == [False] * 5 + [True]


def test_timeout_applies_to_each_env_not_to_the_group():
    class SlowEnv(CounterEnv):
        def step(self, action):
            time.sleep(0.1)
            return super().step(action)

    run = fit_small_run(SlowEnv, envs=16, rollout=1, steps=16, stall_seconds=0.5)
    assert run.restarts == 0
