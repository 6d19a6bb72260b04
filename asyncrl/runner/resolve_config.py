"""Resolves every option from the user's options, the defaults and the machine."""

import math
from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from asyncrl.config import Config, ModelConfig, Options
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError, require_extra
from asyncrl.learner.algorithms import resolve_algorithm
from asyncrl.learner.factory import get_algorithm_class
from asyncrl.models.validation import validate_model
from asyncrl.options import format_flag
from asyncrl.runner.memory import validate_process_memory, validate_sizes
from asyncrl.runner.presets import get_preset, limit_gamma
from asyncrl.runner.stop_conditions import DEFAULT_SECONDS, STOP_CONDITIONS
from asyncrl.runner.topology import Topology, resolve_topology
from asyncrl.runner.unused_options import find_unread_options, remove_unread_options
from asyncrl.spec import EnvSpec
from asyncrl.utils.gpu import diagnose_missing_gpu, is_cuda_available
from asyncrl.utils.torch_setup import has_native_bf16

_BF16_MIN_INPUTS = 128  # with fewer inputs, the conversions cost more than bf16 saves
_BF16_MIN_WIDTH = 128  # unless the layers after the first are this wide


class Resolution(NamedTuple):
    config: Config  # without any `auto` value
    topology: Topology
    unused_flags: list[str]  # set by the user, but not read by the algorithm


def resolve_config(
    user_options: Options,
    env: ResolvedEnv,
    core_count: int,
    adjustable: Set[str] = frozenset(),
    inherited: Set[str] = frozenset(),
) -> Resolution:
    """Apply, in increasing priority: the env's preset, the algorithm's defaults, `user_options`.

    The user's options named in `adjustable` may be changed to fit the others. Those that the
    algorithm does not read are ignored, unless they are `inherited` from a stored run.

    It starts no process and runs nothing on a GPU; `plan_job` adds the checks and timings that do.
    """
    user_options = remove_unset_options(user_options)
    device, spec = _resolve_device(user_options.get("device")), env.spec.representative_spec
    requested = user_options.get("backend", "auto")
    allow_cuda = device == "cuda" and (
        requested == "cuda" or can_select_cuda_backend(user_options, env)
    )
    backend = env.select_backend(requested, allow_cuda)
    defaults = _get_defaults(user_options, env, device, backend)
    unread_names = find_unread_options(Config(**defaults | user_options)) - inherited
    unused_flags = sorted(map(format_flag, user_options.keys() & unread_names))
    user_options = remove_unread_options(user_options, unread_names)
    options: Options = defaults | user_options | {"device": device, "backend": backend}
    config = Config(**options)

    env_multiple = math.lcm(env.env_multiple, config.policies)
    config = replace(config, envs=_resolve_env_count(config, env_multiple, "envs" in user_options))
    _validate_combinations(config, env.spec)
    validate_sizes(config, env.spec)
    if all(getattr(config, name) is None for name in STOP_CONDITIONS):
        config = replace(config, seconds=DEFAULT_SECONDS)
    fixed_options = {name: user_options[name] for name in user_options.keys() - adjustable}
    config = get_algorithm_class(config, env.spec).resolve_config(config, env.spec, fixed_options)
    validate_model(config, env.spec)
    resolved: Options = {"precision": _resolve_precision(config, spec)}
    config = replace(config, **resolved)
    topology = resolve_topology(config, core_count, env_multiple)
    config = replace(config, mode=topology.mode, workers=topology.worker_count)
    validate_process_memory(config, topology)
    return Resolution(config, topology, unused_flags)


def remove_unset_options(options: Options) -> Options:
    return {name: value for name, value in options.items() if not _is_unset(name, value)}


def can_select_cuda_backend(user_options: Options, env: ResolvedEnv) -> bool:
    """Return whether `auto` may select the CUDA backend on a GPU. No option may be unset."""
    if "cuda" not in env.backends:
        return False
    config = Config(**_get_defaults(user_options, env, "cuda", "cuda") | user_options)
    needs_workers = config.mode == "async" or config.workers is not None or config.ray
    env_count = _get_requested_env_count(config, "envs" in user_options)
    return not needs_workers and env.is_cuda_efficient(env_count)


def _is_unset(name: str, value: object) -> bool:
    """`auto` means unset only where it is the default: for --ray it is an address."""
    return value is None or (value == "auto" and getattr(Config, name, None) == "auto")


def _get_defaults(user_options: Options, env: ResolvedEnv, device: str, backend: str) -> Options:
    spec, self_play = env.spec.representative_spec, bool(user_options.get("self_play"))
    algorithm = resolve_algorithm(user_options.get("algo", Config.algo))
    defaults = get_preset(user_options["env"], spec, device, backend, self_play)
    defaults = defaults | algorithm.get_default_options(spec, device)
    return defaults | limit_gamma(env.time_limit, defaults)


def _resolve_device(requested: str | None) -> str:
    if requested != "cpu" and is_cuda_available():
        return "cuda"
    if requested == "cuda":
        raise OptionError(f"--device cuda: {diagnose_missing_gpu() or 'torch finds no GPU'}")
    return "cpu"


def _resolve_precision(config: ModelConfig, spec: EnvSpec) -> str:
    has_bf16 = has_native_bf16(config.device)
    if config.precision == "bf16" and not has_bf16:
        raise OptionError(f"--precision bf16: this {config.device} device has no bf16 arithmetic")
    if config.precision != "auto":
        return config.precision
    leaves = spec.observations.values()
    inputs = sum(sum(leaf.counts) if leaf.kind == "categories" else leaf.size for leaf in leaves)
    is_wide = inputs >= _BF16_MIN_INPUTS or min(config.hidden[1:], default=0) >= _BF16_MIN_WIDTH
    return "bf16" if has_bf16 and is_wide else "fp32"


def _get_requested_env_count(config: Config, is_user_set: bool) -> int:
    """By default, each member of a population has as many envs as a single policy would."""
    return config.envs if is_user_set else config.envs * config.policies


def _resolve_env_count(config: Config, multiple: int, is_user_set: bool) -> int:
    requested = _get_requested_env_count(config, is_user_set)
    rounded = max(1, requested // multiple) * multiple
    if is_user_set and requested != rounded:
        reason = "--policies" if requested % config.policies else "the vector env's size"
        raise OptionError(
            f"--envs {requested} must be a multiple of {multiple} because of {reason}; "
            f"try {rounded} or {rounded + multiple}"
        )
    return rounded


def _validate_combinations(config: Config, spec: EnvSpec) -> None:
    if config.policy_lrs and (count := len(config.policy_lrs)) != config.policies:
        raise OptionError(f"--policy-lrs has {count} rates, so it needs --policies {count}")
    if len(config.policy_lrs) == 1:
        raise OptionError("--policy-lrs is for a population; use --lr")
    if config.reanalysis_workers and config.policies > 1:
        raise OptionError("--reanalysis-workers cannot be combined with --policies")
    multi_agent_flags = {
        "--self-play": config.self_play,
        "--critic central": config.critic == "central",
        "--teams": config.teams != Config.teams,
    }
    for flag, is_set in multi_agent_flags.items():
        if is_set and not spec.teams:
            raise OptionError(f"{flag} needs a PettingZoo env, and this one has a single agent")
    if config.eval_video and not config.eval_seconds:
        raise OptionError("--eval-video needs --eval-seconds, the interval between evaluations")
    if config.tensorboard:
        require_extra("--tensorboard", "tensorboard", "tensorboard")
    if config.energy:
        require_extra("--energy", "codecarbon", "energy")
    if config.lr_schedule == "linear" and config.steps is None:
        raise OptionError("--lr-schedule linear needs --steps, the point at which it reaches zero")
