"""The training configurations that cover the GPU code, and a short run of one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL_OPTIONS
from toy_envs import NoiseEnv
from toy_multi_agent_envs import NimEnv, SpeakerListenerEnv, StaggeredAgentsEnv
from toy_tensor_envs import StaggeredEnv

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.multi_agent.teams import MultiAgentOptions
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.factory import create_trainer
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import resolve_config
from asyncrl.utils.cuda_graph import CudaGraphFunction
from asyncrl.utils.torch_setup import preserve_torch_state


def _create_env_factory(observations=None, actions=None, masked=None):
    """Episodes are truncated after 3 steps, so that final observations are evaluated often."""
    return partial(NoiseEnv, observations, actions, length=3, masked=masked)


_IMAGE_SPACE = spaces.Box(0, 255, (48, 48, 3), np.uint8)
_DICT_SPACE = spaces.Dict(
    image=spaces.Box(0, 1, (24, 24, 3), np.float32),
    vector=spaces.Box(-1, 1, (40,), np.float32),
    codes=spaces.MultiDiscrete([3, 5]),
    token=spaces.Discrete(100_000),
)
_BOX_ACTIONS = spaces.Box(-1, 1, (2,), np.float32)
_TUPLE_ACTIONS = spaces.Tuple([spaces.MultiDiscrete([2, 3]), _BOX_ACTIONS])
_VECTOR, _MASKED = _create_env_factory(), _create_env_factory(masked="info")
_CONTINUOUS, _IMAGE = _create_env_factory(actions=_BOX_ACTIONS), _create_env_factory(_IMAGE_SPACE)
_SMALL_IMAGE = _create_env_factory(spaces.Box(0, 255, (24, 24, 1), np.uint8))
_LARGE_IMAGE = _create_env_factory(spaces.Box(0, 255, (140, 132, 1), np.uint8))
_CUDA_ENV = partial(StaggeredEnv, device="cuda", mask_location="info")

_DEFAULTS = SMALL_OPTIONS | {
    "env": "test", "mode": "serial", "device": "cpu", "precision": "fp32", "rollout": 4,
    "lr_schedule": "linear", "steps": 200,
}  # fmt: skip
_REPLAY = {"replay_warmup": 16, "replay_ratio": 1, "minibatch": 8, "replay_size": 400}
_APEX = _REPLAY | {"algo": "apex", "target_period": 3, "exploration_steps": 100}
_MUZERO = _REPLAY | {"algo": "muzero", "simulations": 2, "unroll": 2, "n_step": 2}
_POPULATION = {"policies": 2, "envs": 16, "generation_steps": 32, "steps": 1000}
_RECURRENT = {"core": "lstm", "previous_action": True, "previous_reward": True}
_CUSTOM = {"encoder": "device.toy_modules:FlatEncoder", "core": "device.toy_modules:ElmanCore"}

CASES = {
    "appo": (_MASKED, {"core": "none", "minibatch": 8, "lr_schedule": "kl"}),
    "impala": (_CONTINUOUS, {"algo": "impala", "core": "gru", "critic": "separate"}),
    "a2c": (_VECTOR, {"algo": "a2c", "rotation": 2, "rollout": 2}),
    "apex": (_MASKED, _APEX),
    "c51": (_IMAGE, _APEX | {"atoms": 5, "dueling": False}),
    "sac": (_CONTINUOUS, _REPLAY | {"algo": "sac", "priority": 0.5}),
    "td3": (_CONTINUOUS, _REPLAY | {"algo": "td3"}),
    "sac_image": (_create_env_factory(_IMAGE_SPACE, _BOX_ACTIONS), _REPLAY | {"algo": "sac"}),
    "es": (_create_env_factory(spaces.Discrete(5), _TUPLE_ACTIONS), {"algo": "es"}),
    "cmaes": (_MASKED, {"algo": "cmaes", "hidden": (3,)}),
    "muzero": (_MASKED, _MUZERO),
    "muzero_puct": (_IMAGE, _MUZERO | {"search": "puct"}),
    "impala_encoder_lstm": (_IMAGE, _RECURRENT | {"encoder": "impala"}),
    "nature_encoder": (_LARGE_IMAGE, {"encoder": "nature", "normalize_pixels": True}),
    "resnet_encoder": (_SMALL_IMAGE, {"encoder": "resnet", "core": "gru"}),
    "downsampled_image": (_LARGE_IMAGE, {"core": "none"}),
    "dict_observations": (_create_env_factory(_DICT_SPACE, _TUPLE_ACTIONS), _RECURRENT),
    "custom_modules": (_create_env_factory(_DICT_SPACE), _CUSTOM),
    "cuda_env": (_CUDA_ENV, _RECURRENT),
    "cuda_env_apex": (_CUDA_ENV, _APEX),
    "teams": (SpeakerListenerEnv, {"core": "gru"}),
    "teams_apex": (StaggeredAgentsEnv, _APEX | {"teams": "one"}),
    "central_critic": (StaggeredAgentsEnv, {"critic": "central", "teams": "one", "core": "lstm"}),
    "self_play": (NimEnv, {"self_play": 2, "self_play_steps": 16, "teams": "one"}),
    "population": (_VECTOR, _POPULATION | {"minibatch": 16}),
    "population_sac": (_CONTINUOUS, _REPLAY | _POPULATION | {"algo": "sac", "minibatch": 16}),
    "population_teams": (SpeakerListenerEnv, _POPULATION | {"minibatch": 16}),
}
_FP32_ONLY = "es", "cmaes"


def list_cases(fast_names=()):
    """Return each (name, precision). All but the fp32 cases in `fast_names` are marked slow."""
    cases = [(name, "fp32") for name in CASES]
    cases += [(name, "bf16") for name in CASES if name not in _FP32_ONLY]
    fast_cases = [(name, "fp32") for name in fast_names]
    return [c if c in fast_cases else pytest.param(*c, marks=pytest.mark.slow) for c in cases]


def create_cpu_job(name, **options):
    """Resolve `CASES[name]` and `options` for the CPU, so that no GPU is queried."""
    make_env, case_options = CASES[name]
    options = _DEFAULTS | case_options | options
    env = resolve_env(make_env, {}, MultiAgentOptions.from_options(options))
    config, topology, _ = resolve_config(options, env, 1)
    return TrainingJob.from_env(config, topology, env)


def train_case(name, precision="fp32", device="cuda", iteration_count=6, **options):
    """Train `CASES[name]` in one process, with `options` as overrides.

    Returns:
        The learner's state, `version` and `metrics` after each iteration. The last state is not
        sufficient, because a population's selection may overwrite a faulty member.
    """
    job = create_cpu_job(name, **options)
    with preserve_torch_state():
        state = job.create_initial_state(None)
        backend = "cuda" if name.startswith("cuda_env") else job.config.backend
        config = replace(job.config, device=device, precision=precision, backend=backend)
        job = replace(job, config=config)
        with create_trainer(job, state, Supervisor(lambda _: None)) as trainer:
            learner, states = trainer.learner, []
            for _ in range(iteration_count):
                learner.run_iteration(trainer.sampler)
                progress = {"version": learner.algorithm.version, "metrics": learner.metrics}
                states.append(learner.state_dict() | progress)
    assert states[-1]["version"] > 0
    return states


def train_case_eagerly(*arguments, **options):
    """Like `train_case`, without any graph."""

    def call_directly(self, *tensors):
        return self._function(*(tensor.to(self._device) for tensor in tensors))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(CudaGraphFunction, "__call__", call_directly)
        return train_case(*arguments, **options)
