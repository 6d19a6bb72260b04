"""Creates and resets a user's env in the main process, to read its spaces and validate it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium

from asyncrl.envs.adapters.gymnasium_env import GymnasiumVecEnv, get_leaf_values
from asyncrl.envs.adapters.vector_env import (
    VectorEnvAdapter,
    get_declared_autoreset_mode,
    get_tensor_device,
)
from asyncrl.envs.multi_agent.pettingzoo_adapter import is_multi_agent_env
from asyncrl.envs.multi_agent.teams import MultiAgentOptions, build_multi_agent_spec
from asyncrl.envs.multi_agent.vec_env import MultiAgentVecEnv
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.envs.spaces import MASK_KEY, has_branches
from asyncrl.envs.spec_builder import build_wrapped_env_spec, validate_space_sizes
from asyncrl.envs.validation import CONVERSION_ERRORS, require_distinct_envs
from asyncrl.envs.wrappers.action_masks import add_mask_to_info
from asyncrl.envs.wrappers.layers import is_vector_env
from asyncrl.envs.wrappers.normalization import reject_subprocess_wrappers
from asyncrl.errors import OptionError
from asyncrl.parallel.failures import convert_exit_to_error
from asyncrl.protocols import EnvFactory
from asyncrl.spec import ACTION_MASK
from asyncrl.utils.global_random import preserve_global_generators, seed_global_generators

_NOTICE_DELAY_SECONDS = 5.0
_MAX_LOOKUP_SECONDS = 0.01  # a factory that returns an existing env takes less

log = logging.getLogger("asyncrl")


@dataclass(frozen=True)
class EnvProbe:
    """Resolves single, vector and multi-agent envs. At most one instance is open at a time.

    Attributes:
        env_count: The `num_envs` of a vector env. With 2, one that ignores it is detected.
        seed: For the global generators, from which a constructor may draw.
        exit_stack: If given, the instance stays open until this exits, and is the first env of a
            backend that is used in this process.
    """

    multi_agent_options: MultiAgentOptions = MultiAgentOptions()
    env_count: int = 2
    seed: int = 0
    exit_stack: ExitStack | None = None

    def resolve(self, name: str, make_env: partial, sets_size: bool) -> ResolvedEnv:
        """If `sets_size`, `make_env` has an unbound `num_envs`, which the trainer sets."""
        kwargs = {"num_envs": self.env_count} if sets_size else {}
        with (
            ExitStack() as stack,
            preserve_global_generators(),
            convert_exit_to_error(f"the env {name}"),
            _announce_wait(name),
        ):
            env = self._create_distinct_env(name, partial(make_env, **kwargs))
            factory = _ReusingFactory(make_env, kwargs, env)
            stack.callback(factory.close)
            if is_multi_agent_env(env):
                resolved_env = _probe_multi_agent_env(name, factory, env, self.multi_agent_options)
            elif is_vector_env(env):
                fixed_size = 0 if sets_size and env.num_envs == self.env_count else env.num_envs
                resolved_env = _probe_vector_env(name, factory, env, fixed_size)
            else:
                resolved_env = _probe_single_env(name, factory, env)
            if self.exit_stack:
                self.exit_stack.enter_context(stack.pop_all())
        return resolved_env

    def _create_distinct_env(self, name: str, make_env: partial) -> Any:
        """Create an env. If that takes no time, replace it, to verify that each one is new."""
        start = time.perf_counter()
        env = self._create_env(name, make_env)
        # One vector env may be all of a run's envs.
        if is_vector_env(env) or time.perf_counter() - start > _MAX_LOOKUP_SECONDS:
            return env
        env.close()
        replacement = self._create_env(name, make_env)
        require_distinct_envs(name, [env, replacement])
        return replacement

    def _create_env(self, name: str, make_env: partial) -> Any:
        seed_global_generators(self.seed, include_torch=True)
        try:
            env = make_env()
        except (TypeError, MemoryError, gymnasium.error.DependencyNotInstalled) as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):
                raise
            raise OptionError(f"cannot make {name}: {error}") from None
        is_single = isinstance(getattr(env, "action_space", None), gymnasium.Space)
        if not (is_single or is_vector_env(env) or is_multi_agent_env(env)):
            raise OptionError(f"expected a Gymnasium or PettingZoo env, got {type(env).__name__}")
        return env


class _ReusingFactory:
    """Calls `make_env`, but first returns `env`, its result for `kwargs`, if that is still open."""

    def __init__(self, make_env: partial, kwargs: dict[str, Any], env: Any) -> None:
        self.make_env, self._kwargs, self._open_envs = make_env, kwargs, [env]

    def __call__(self, **kwargs: Any) -> Any:
        if self._open_envs and kwargs == self._kwargs:
            return self._open_envs.pop()
        self.close()
        return self.make_env(**kwargs)

    def __reduce__(self) -> tuple:
        """Close the open env: another process will create envs, which may need its resources."""
        self.close()
        return partial, (self.make_env,)

    def close(self) -> None:
        if self._open_envs:
            self._open_envs.pop().close()


@contextmanager
def _announce_wait(name: str) -> Iterator[None]:
    message = f"Waiting for the env {name} to start; each further instance may take as long."
    timer = threading.Timer(_NOTICE_DELAY_SECONDS, log.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _reset_env(name: str, env: Any) -> tuple[Any, dict]:
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise OptionError(f"{name}: reset must return the observation and an info dict")
    return result


def _probe_single_env(name: str, factory: _ReusingFactory, env: Any) -> ResolvedEnv:
    env_spaces = env.observation_space, env.action_space
    validate_space_sizes(*env_spaces)
    observation, info = _reset_env(name, env)
    spec, ignored_keys = build_wrapped_env_spec(env, *env_spaces, observation, info)
    if spec.has_mask_method:
        observation, info = _reset_env(name, add_mask_to_info(env, spec))
    if ACTION_MASK in spec.observations:
        try:
            get_leaf_values(spec, ACTION_MASK, [observation], [info])
        except CONVERSION_ERRORS as error:
            raise OptionError(f"{name}: invalid {MASK_KEY}: {error}") from None
    create = partial(GymnasiumVecEnv, name, factory, spec)
    return ResolvedEnv(spec, {"gymnasium": create}, factory.make_env, ignored_keys)


def _probe_vector_env(
    name: str, factory: _ReusingFactory, env: Any, fixed_size: int
) -> ResolvedEnv:
    env_spaces = env.single_observation_space, env.single_action_space
    validate_space_sizes(*env_spaces)
    reject_subprocess_wrappers(name, env)
    if get_declared_autoreset_mode(name, env) is None:
        log.warning(
            '%s declares no metadata["autoreset_mode"], so NEXT_STEP is assumed unless its info '
            "has final_obs. With another mode, the first step of each episode would be discarded.",
            name,
        )
    observations, info = _reset_env(name, env)
    spec, ignored_keys = build_wrapped_env_spec(env, *env_spaces, observations, info)
    if any(has_branches(leaf.path) for leaf in (spec.observations | spec.actions).values()):
        raise OptionError(f"{name}: a OneOf space cannot be batched; use a non-vector env")
    device = get_tensor_device(spec, observations)
    names = ["cuda", "gymnasium"] if getattr(device, "type", None) == "cuda" else ["gymnasium"]
    create: EnvFactory = partial(VectorEnvAdapter, name, factory, spec, fixed_size)
    backends = dict.fromkeys(names, create)
    return ResolvedEnv(spec, backends, factory.make_env, ignored_keys, fixed_size or 1)


def _probe_multi_agent_env(
    name: str, factory: _ReusingFactory, env: Any, options: MultiAgentOptions
) -> ResolvedEnv:
    spec, ignored_keys = build_multi_agent_spec(name, env, options)
    create = partial(MultiAgentVecEnv, name, factory, spec)
    time_limit = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
    return ResolvedEnv(
        spec, {"gymnasium": create}, factory.make_env, ignored_keys, time_limit=time_limit
    )
