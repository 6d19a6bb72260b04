"""Every algorithm supports every mode, resuming, evaluation and export."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import create_test_trainer, read_metrics
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from toy_envs import NoiseEnv

import asyncrl
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.envs.factory import resolve_env
from asyncrl.learner.algorithms import ALGORITHMS
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export
from asyncrl.runner.resolve_config import resolve_config

# appo and muzero have separate tests.
ALGOS = ["impala", "a2c", "apex", "sac", "td3", "es", "cmaes", "toy_algorithms:HillClimbing"]
OPTIONS = {"envs": 16, "rollout": 4, "hidden": (16,), "device": "cpu", "mode": "serial"}
REPLAY_OPTIONS = {
    "replay_warmup": 200, "exploration_steps": 1000, "minibatch": 64, "replay_ratio": 8,
    "gamma": 0.5, "lr": 0.01,
}  # fmt: skip


class SignEnv(gymnasium.Env):
    """Shows -1 or 1, and rewards a matching action with 1. A random policy's return is 2 of 4."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timestep = 0
        return self.sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        signed_action = action[0] if np.ndim(action) else 2 * action - 1
        reward, self.timestep = (1 + signed_action * self.sign) / 2, self.timestep + 1
        return self.sample_observation(), float(reward), False, self.timestep == 4, {}

    def sample_observation(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign])


def get_env_factory(algo):
    return partial(SignEnv, continuous=algo in ("sac", "td3"))


def fit_algorithm(algo, **options):
    defaults = OPTIONS | (REPLAY_OPTIONS if algo in ("apex", "sac", "td3") else {})
    return asyncrl.fit(get_env_factory(algo), algo=algo, run_dir="run", **defaults | options)


@pytest.mark.parametrize(
    "algo",
    [pytest.param(a, marks=[] if a in ("apex", "es") else pytest.mark.slow) for a in ALGOS],
)
def test_algorithm_learns_evaluates_and_exports(algo, device):
    import onnxruntime

    run = fit_algorithm(algo, target_return=3.5, steps=100_000, device=device)
    assert run.stopped_by == "target_return"
    assert evaluate("run", 20, env=get_env_factory(algo), greedy=True).return_mean > 3.4
    export("run", "policy.onnx", env=get_env_factory(algo))
    observations, agent = np.float32([[-1], [1], [0.3]]), asyncrl.load("run")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    assert np.allclose(actions, [agent.act(obs, greedy=True) for obs in observations], atol=1e-5)


@pytest.mark.parametrize(
    ("algo", "mode"),
    [
        pytest.param(algo, mode, marks=[] if (algo, mode) == ("apex", "sync") else pytest.mark.slow)
        for algo in ["a2c", "apex", "td3", "es", "cmaes"]
        for mode in ["sync", "async"]
    ],
)
def test_algorithm_learns_in_parallel_modes(algo, mode):
    run = fit_algorithm(algo, mode=mode, workers=2, target_return=3.5, steps=200_000)
    assert (run.stopped_by, run.restarts) == ("target_return", 0)


@pytest.mark.parametrize("algo", ALGOS)
def test_resume_restores_all_state_and_allows_different_env_count(algo):
    fit_algorithm(algo, steps=640)
    before = RunDirectory("run").load().learner
    asyncrl.fit(get_env_factory(algo), run_dir="run")
    after = RunDirectory("run").load().learner
    assert before.keys() == after.keys()
    for actual, expected in zip(tree_leaves(after), tree_leaves(before), strict=True):
        if isinstance(expected, str):
            assert actual == expected
        else:
            assert_close(actual, expected, rtol=0, atol=1e-9)
    assert asyncrl.fit(get_env_factory(algo), run_dir="run", envs=10, steps=1280).steps == 1280


@pytest.mark.parametrize("mode", ["serial", pytest.param("async", marks=pytest.mark.slow)])
def test_replay_ratio_is_exact_and_resumed_run_refills_before_training(mode):
    options = {"replay_ratio": 2.5, "replay_warmup": 256, "replay_size": 3200}
    fit_algorithm("apex", steps=1024, mode=mode, checkpoint_seconds=1e-9, **options)
    assert RunDirectory("run").load().learner["version"] == (1024 - 192) * 2.5 // 64
    asyncrl.fit(get_env_factory("apex"), run_dir="run", steps=1344, mode="serial", workers=1)
    has_loss = ["value_loss" in record for record in read_metrics("run") if record["steps"] > 1024]
    assert has_loss == [False, False, False, False, True]  # after a tenth of the capacity


@pytest.mark.parametrize(
    "options",
    [
        {"double": False, "dueling": False, "priority": 0, "n_step": 1, "exploration_spread": 0},
        {"atoms": 21, "value_range": 3},
    ],
    ids=["plain DQN", "C51"],
)
def test_apex_variant_learns(options):
    run = fit_algorithm("apex", target_return=3.6, steps=30_000, **options)
    assert run.stopped_by == "target_return"


NESTED = spaces.Dict(discrete=spaces.Discrete(3), matrix=spaces.Box(-1, 1, (2, 2)))
NESTED_WITH_IMAGE = spaces.Dict(image=spaces.Box(0, 255, (4, 24, 24), np.uint8), nested=NESTED)
CONTINUOUS_ACTIONS = spaces.Dict(scalar=spaces.Box(-3, 5, ()), matrix=spaces.Box(0, 1, (2, 2)))
MIXED_ACTIONS = spaces.Tuple([CONTINUOUS_ACTIONS, spaces.MultiDiscrete([2, 3])])


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("a2c", partial(NoiseEnv, NESTED_WITH_IMAGE, masked="info")),
        ("apex", partial(NoiseEnv, NESTED_WITH_IMAGE, masked="info")),
        ("sac", partial(NoiseEnv, NESTED_WITH_IMAGE, CONTINUOUS_ACTIONS)),
        ("td3", partial(NoiseEnv, NESTED, CONTINUOUS_ACTIONS)),
        ("es", partial(NoiseEnv, NESTED, masked="observation")),
        ("cmaes", partial(NoiseEnv, NESTED, MIXED_ACTIONS)),
    ],
)
def test_algorithm_supports_nested_spaces_and_masks(algo, env, device, capsys):
    options = {"replay_warmup": 0, "replay_ratio": 1, "replay_size": 500, "minibatch": 32}
    with create_test_trainer(env, algo=algo, device=device, **options) as (learner, sampler):
        for _ in range(6):
            learner.run_iteration(sampler)
    assert learner.algorithm.version > 0
    assert "WorkerFailure" not in capsys.readouterr().out  # the test supervisor prints them


@pytest.mark.parametrize(
    ("algo", "env", "options", "message"),
    [
        ("apex", "Pendulum-v1", {}, "single discrete action; use sac, td3 or appo"),
        ("sac", "CartPole-v1", {}, "bounded continuous actions; use apex or appo"),
        ("td3", partial(NoiseEnv, actions=spaces.Box(0, np.inf)), {}, "bounded.*use appo"),
        ("apex", "CartPole-v1", {"core": "lstm"}, "--algo apex.*--core.*use appo"),
        ("sac", "Pendulum-v1", {"core": "lstm"}, "--algo sac.*--core.*use appo"),
        ("es", "CartPole-v1", {"lr_schedule": "kl"}, "es has no --lr-schedule kl"),
        ("apex", "CartPole-v1", {"atoms": 5, "normalize_rewards": False}, "positive --value-range"),
        ("es", "dmlab_like", {}, "no images.*use appo"),
        ("es", "CartPole-v1", {"envs": 5}, "try --envs 6"),
        ("cmaes", "CartPole-v1", {"hidden": (64, 64)}, "4,610; lower --hidden, or use es"),
        ("a2c", "CartPole-v1", {"envs": 10, "rotation": 4}, "must divide the 10 envs"),
        ("apex", "ALE/Pong-v5", {"replay_size": 10**9}, "TB of memory.*--replay-size"),
        ("toy_envs:CounterEnv", "CartPole-v1", {}, "subclass of asyncrl.protocols.Algorithm"),
        ("toy_algorithms:Evolution", "CartPole-v1", {}, "must implement evolve, make_actor"),
        ("toy_algorithms:HillClimb", "CartPole-v1", {}, "did you mean.*HillClimbing"),
    ],
)
def test_fit_rejects_unsupported_options_before_writing_files(algo, env, options, message):
    with pytest.raises(asyncrl.OptionError, match=message):
        asyncrl.fit(env, algo=algo, device="cpu", **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "value", "expected_algos"),
    [
        ("epochs", 7, {"appo", "impala", "a2c"}),
        ("entropy", 0.123, {"appo", "impala", "a2c", "muzero"}),
        ("gamma", 0.123, set(ALGORITHMS) - {"es", "cmaes"}),
        ("lr", 0.123, set(ALGORITHMS) - {"cmaes"}),
        ("n_step", 7, {"apex", "sac", "td3", "muzero"}),
        ("exploration", 0.123, {"apex", "td3", "es", "cmaes"}),
        ("atoms", 7, {"apex"}),
        ("unroll", 7, {"muzero"}),
        ("exploration_spread", 2, {"apex"}),
        ("exploration_steps", 7, {"apex", "td3"}),
        ("evaluation_exploration", "scheduled", {"apex", "td3"}),
        ("importance_exponent", 0.5, {"apex", "muzero"}),  # the others have no priority by default
        ("value_range", 7, set()),  # without --atoms
        ("critic", "separate", {"appo", "impala", "a2c"}),
        ("minibatch", 32, set(ALGORITHMS) - {"es", "cmaes"}),
    ],
)
def test_option_groups_contain_exactly_the_options_in_use(name, value, expected_algos):
    def uses_option(algo):
        options = {"env": "test", "algo": algo, "device": "cpu", name: value}
        return not resolve_config(options, resolve_env(get_env_factory(algo), {}), 1).unused_flags

    assert set(filter(uses_option, ALGORITHMS)) == expected_algos
    assert uses_option("toy_algorithms:HillClimbing")  # a custom algorithm may read any option
