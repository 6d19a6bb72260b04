"""Resolves an env name or callable to its spec and the backends that can run it."""

import importlib
from annotationlib import Format
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec
from gymnasium.envs.registration import load_env_creator

from asyncrl.config import Config, Options
from asyncrl.envs import registration  # noqa: F401
from asyncrl.envs.adapters.envpool_env import create_gymnasium_pool
from asyncrl.envs.callables import remove_bound_kwargs
from asyncrl.envs.kernels.simulator import validate_count
from asyncrl.envs.minigrid import catalog as minigrid
from asyncrl.envs.multi_agent.pettingzoo_adapter import get_pettingzoo_registry
from asyncrl.envs.multi_agent.teams import MultiAgentOptions
from asyncrl.envs.probe import EnvProbe
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.protocols import EnvFactory, VecEnv
from asyncrl.utils.imports import import_members

MAZE_ENV_NAME = "dmlab_like"

# A GPU's fused multiply-add occasionally moves a ray to an adjacent texel.
_MAZE_PIXEL_TOLERANCE = 0.002
# Annotations may name types that only a type checker imports.
_get_signature = partial(signature, annotation_format=Format.FORWARDREF)


def resolve_env(
    env: str | Callable[..., Any],
    kwargs: dict[str, Any],
    multi_agent_options: MultiAgentOptions = MultiAgentOptions(),
    **probe_options: Any,
) -> ResolvedEnv:
    """Resolve `env` with its `kwargs`, or raise `OptionError`.

    `env` is a callable, `module:callable`, the built-in maze, or a Gymnasium or PettingZoo id.
    `probe_options` are the other attributes of `EnvProbe`.
    """
    probe = EnvProbe(multi_agent_options, **probe_options)
    if callable(env):
        make_env = _bind_kwargs(env, remove_bound_kwargs(env, kwargs))
        return _probe_env(get_env_name(env), make_env, probe)
    if env == MAZE_ENV_NAME:
        from asyncrl.envs import maze

        make_simulator = _bind_kwargs(maze.make_simulator, kwargs)
        make_env = partial(gymnasium.make, f"asyncrl/{MAZE_ENV_NAME}", **kwargs)
        maze_env = ResolvedEnv(make_simulator().spec, {}, make_env)
        return _add_kernel_backends(maze_env, make_simulator, _MAZE_PIXEL_TOLERANCE)
    module_name, _, name = env.rpartition(":")
    if not is_importable(env):
        raise OptionError(
            f"the env {env} cannot be imported; resume with asyncrl.fit(function, run_dir=...), "
            "and run the agent with asyncrl.load"
        )
    members = import_members("--env", env, callable) if module_name else {}
    if env in members:
        return _probe_env(env, _bind_kwargs(members[env], kwargs), probe)
    for package in ("minigrid",) if "MiniGrid" in name else ("ale_py", "minigrid"):
        if name not in gymnasium.registry:
            importlib.import_module(package)  # importing registers its ids
    if name in gymnasium.registry:
        return _resolve_gymnasium_id(name, kwargs, probe)
    if name in (registry := get_pettingzoo_registry()):
        return _probe_env(env, partial(registry[name], **kwargs), probe)
    raise make_unknown_name_error(
        "env", env, [MAZE_ENV_NAME, *gymnasium.registry, *registry, *members]
    )


def resolve_env_from_options(
    options: Options,
    env: str | Callable[..., Any] | None = None,
    exit_stack: ExitStack | None = None,
) -> ResolvedEnv:
    """Resolve the env that `options` describe. `env` replaces their `env`.

    With an `exit_stack`, this process can reuse the probed instance: see `EnvProbe`.
    """
    return resolve_env(
        env or options["env"],
        options.get("env_kwargs", {}),
        MultiAgentOptions.from_options(options),
        env_count=1 if options.get("envs") == 1 else EnvProbe.env_count,
        seed=options.get("seed", Config.seed),
        exit_stack=exit_stack,
    )


def get_env_name(env: str | Callable[..., Any]) -> str:
    if isinstance(env, str):
        return env
    if not callable(env):
        raise OptionError(f"env must be a name or a function that returns a new env, not {env}")
    # Angle brackets mark a callable that cannot be imported, as in `<lambda>`.
    return f"{env.__module__}:{getattr(env, '__qualname__', f'<{type(env).__name__}>')}"


def is_importable(name: str) -> bool:
    """Return whether another process can resolve a `name` from `get_env_name`."""
    return not name.startswith("__main__:") and "<" not in name


def make_original_env(make_env: partial, render_mode: str | None = None) -> Any:
    """Call a `ResolvedEnv.make_original`. The result may be a vector or multi-agent env."""
    creator: Any = make_env.func
    if creator is gymnasium.make and isinstance(make_env.args[0], GymnasiumSpec):
        entry_point = make_env.args[0].entry_point
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    kwargs = {"num_envs": make_env.keywords.get("num_envs", 1), "render_mode": render_mode}
    env = make_env(**{k: v for k, v in kwargs.items() if v and _has_parameter(creator, k)})
    if render_mode in getattr(env, "metadata", {}).get("render_modes", ()):
        env.unwrapped.render_mode = render_mode  # for a creator without that parameter
    return env


def _resolve_gymnasium_id(env_id: str, kwargs: dict[str, Any], probe: EnvProbe) -> ResolvedEnv:
    gym_spec = gymnasium.spec(env_id)
    if gym_spec.entry_point == "ale_py.env:AtariEnv":
        from asyncrl.envs.atari_factory import resolve_atari_env

        if atari_env := resolve_atari_env(gym_spec, kwargs):
            return atari_env
    if env_id in minigrid.TASKS and kwargs.get("max_steps") is not None:
        validate_count("max_steps", kwargs["max_steps"])
    # Workers receive `gym_spec`, because they may never run the code that registered the id.
    if gym_spec.entry_point is None:
        return _probe_env(env_id, partial(_make_vector_env, gym_spec, **kwargs), probe)
    make_env = partial(gymnasium.make, gym_spec, disable_env_checker=True, **kwargs)
    env = _probe_env(env_id, make_env, probe)
    backends = env.backends | {
        "envpool": partial(create_gymnasium_pool, env.spec, gym_spec, kwargs)
    }
    env = replace(env, backends=backends)
    if env_id in minigrid.TASKS and kwargs.keys() <= {"max_steps"}:
        return _add_kernel_backends(env, partial(_make_minigrid_simulator, env_id, **kwargs))
    return env


def _make_vector_env(gym_spec: GymnasiumSpec, num_envs: int, **kwargs: Any) -> Any:
    return gymnasium.make_vec(gym_spec, num_envs, **kwargs)


def _add_kernel_backends(
    env: ResolvedEnv, make_simulator: Callable[[], Any], tolerance: float = 0
) -> ResolvedEnv:
    backends: dict[str, EnvFactory] = {
        name: partial(_make_kernel_env, make_simulator, name) for name in ("cuda", "native")
    }
    return replace(
        env,
        backends=backends | env.backends,
        make_simulator=make_simulator,
        find_cuda_mismatch=partial(_find_cuda_mismatch, make_simulator, tolerance),
    )


def _find_cuda_mismatch(make_simulator: Callable[[], Any], tolerance: float) -> str | None:
    from asyncrl.envs.kernels.verification import find_mismatch

    return find_mismatch(make_simulator(), tolerance)


def _make_kernel_env(make_simulator: Callable[[], Any], backend: str, env_count: int) -> VecEnv:
    """Numba is slow to import, so only the processes that step its kernels import it."""
    if backend == "cuda":
        from asyncrl.envs.kernels.cuda import CudaKernelEnv

        return CudaKernelEnv(make_simulator(), env_count)
    from asyncrl.envs.kernels.cpu import CpuKernelEnv

    return CpuKernelEnv(make_simulator(), env_count)


def _make_minigrid_simulator(task: str, **kwargs: Any) -> Any:
    from asyncrl.envs.minigrid import simulator

    return simulator.make_simulator(task, **kwargs)


def _probe_env(name: str, make_env: partial, probe: EnvProbe) -> ResolvedEnv:
    sets_size = _has_parameter(make_env.func, "num_envs") and "num_envs" not in make_env.keywords
    return probe.resolve(name, make_env, sets_size)


def _bind_kwargs(function: Callable[..., Any], kwargs: dict[str, Any]) -> partial:
    """Return `function` with the user's `kwargs`, or raise `OptionError` if they do not match."""
    defaults = {"num_envs": 1} if _has_parameter(function, "num_envs") else {}
    try:
        with suppress(ValueError):  # compiled callables may have no signature
            _get_signature(function).bind(**defaults | kwargs)
    except TypeError as error:
        raise OptionError(f"invalid --env-kwargs for {get_env_name(function)}: {error}") from None
    return partial(function, **kwargs)


def _has_parameter(function: Any, name: str) -> bool:
    with suppress(ValueError):  # compiled callables may have no signature
        return name in _get_signature(function).parameters
    return False
