"""Selects a run's device, backend and mode from GPU probes and throughput measurements."""

import logging
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from asyncrl.config import Config, ModelConfig, Options, TopologyConfig
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.errors import OptionError, RunError
from asyncrl.options import get_option_names
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.runner.gpu_probe import GpuProbe, GpuSharing
from asyncrl.runner.job import TrainingJob
from asyncrl.runner.resolve_config import (
    Resolution,
    can_select_cuda_backend,
    remove_unset_options,
    resolve_config,
)
from asyncrl.runner.timing import measure_steps_per_second
from asyncrl.utils import gpu
from asyncrl.utils.machine_cache import load_or_compute

_MAX_CPU_WIDTH = 256  # a GPU trains a wider network faster, as it does any convolutional one
# Runs that differ only in other options, such as the seed or the learning rate, share a timing.
_THROUGHPUT_OPTIONS = (
    *get_option_names(TopologyConfig, ModelConfig), "env", "env_kwargs", "algo", "policies",
    "teams", "self_play", "epochs", "rotation", "replay_ratio", "atoms", "search", "simulations",
    "unroll", "reanalysis", "reanalysis_workers",
)  # fmt: skip

log = logging.getLogger("asyncrl")


def plan_job(
    user_options: Options,
    env: ResolvedEnv,
    core_count: int,
    probe: GpuProbe,
    adjustable: Set[str] = frozenset(),
    previous_backend: str | None = None,
    inherited: Set[str] = frozenset(),
) -> tuple[TrainingJob, list[str]]:
    """Like `resolve_config`, with checks and timings on a GPU. Each fallback logs a warning.

    A resumed run keeps `previous_backend` instead of timing the backends again.

    Returns:
        The job, and the flags that its algorithm does not use.
    """
    options = remove_unset_options(user_options)
    resolve = partial(
        resolve_config, env=env, core_count=core_count, adjustable=adjustable, inherited=inherited
    )
    if gpu.select_device(options.get("device")) == "cuda":
        plan = _GpuPlanner(options, env, resolve, probe).select_plan(previous_backend)
    else:
        plan = _Plan(resolve(options | {"device": "cpu"}))
    for notice in plan.notices:
        log.warning("%s", notice)
    config, topology, unused_flags = plan.resolution
    job = TrainingJob.from_env(config, topology, env)
    return replace(job, can_share_gpu=plan.can_share_gpu), unused_flags


@dataclass(frozen=True)
class _Plan:
    resolution: Resolution
    notices: tuple[str, ...] = ()  # logged only if this plan is selected
    can_share_gpu: bool = True

    @property
    def config(self) -> Config:
        return self.resolution.config


@dataclass(frozen=True)
class _GpuPlanner:
    options: Options
    env: ResolvedEnv
    resolve: Callable[[Options], Resolution]
    probe: GpuProbe

    def select_plan(self, previous_backend: str | None) -> _Plan:
        options, env = self.options, self.env
        config = self.resolve(options).config  # rejects invalid options before any slow check
        is_cuda_allowed = "backend" not in options and can_select_cuda_backend(options, env)
        if config.backend == "cuda" or is_cuda_allowed:
            if problem := self.probe.diagnose_cuda_envs(config, env):
                log.warning("Using the native backend: %s", problem)
                return self._select_device_by_timing(self._create_plan({"backend": "native"}))
            if config.backend != "cuda":
                if previous_backend in (config.backend, "cuda"):
                    return self._create_plan({"backend": previous_backend})
                return self._select_faster(self._create_plan({}), "backend", "cuda")
        return self._select_device_by_timing(self._create_plan({}))

    def _select_device_by_timing(self, plan: _Plan) -> _Plan:
        config = plan.config
        width = max((*config.hidden, 0 if config.core == "none" else config.core_size))
        is_small = width <= _MAX_CPU_WIDTH and not self.env.spec.representative_spec.has_images
        if "device" in self.options or config.backend == "cuda" or not is_small:
            return plan
        return self._select_faster(plan, "device", "cpu")

    def _select_faster(self, default: _Plan, name: str, value: str) -> _Plan:
        """Return the faster of `default` and the plan in which the option `name` has `value`.

        Speed is in minibatches per second: a preset with larger ones needs more steps to learn.
        """
        if default.config.learners > 1 or default.config.ray:  # a few seconds cannot start them
            return default
        try:
            PickledCallable(partial(repr, self.env))
            plans = {
                getattr(default.config, name): default,
                value: self._create_plan({name: value}),
            }
        except OptionError:  # no worker can create the env, or other options exclude `value`
            return default
        rates: dict[str, float] = {}

        def time_plans() -> str:
            values = " and ".join(plans)
            log.warning("Timing --%s %s, once for this machine; the flag skips it", name, values)
            rates.update(self._measure_plans(name, plans))
            if len(rates) < len(plans):
                raise RunError("a failure may be temporary, so the result is not cached")
            return max(rates, key=rates.__getitem__)

        sizes = [[getattr(p.config, k) for k in _THROUGHPUT_OPTIONS] for p in plans.values()]
        core_count = default.resolution.topology.core_count
        key = gpu.get_gpu_identity(), core_count, self.env.spec, sizes
        with suppress(RunError):
            fastest = load_or_compute("timing", key, time_plans)
            details = ", ".join(f"{k} {rate:,.1f} minibatches/s" for k, rate in rates.items())
            log.warning("Using --%s %s, the faster here (%s)", name, fastest, details or "cached")
            return plans[fastest]
        return next((plans[candidate] for candidate in rates), default)

    def _measure_plans(self, name: str, plans: dict[str, _Plan]) -> dict[str, float]:
        """Return the minibatches/s of the plans that run, by their value of option `name`."""
        rates = {}
        for value, plan in plans.items():
            config, topology, _ = plan.resolution
            try:
                measure = partial(measure_steps_per_second, config, topology, self.env)
                rates[value] = self.probe.run_isolated(measure) / config.minibatch
            except RunError as error:
                log.warning("--%s %s failed in its timing: %s", name, value, error)
        return rates

    def _create_plan(self, overrides: Options) -> _Plan:
        """Resolve the options with `overrides`, and without the processes that cannot work."""
        config, topology, _ = resolution = self.resolve(self.options | overrides)
        is_one_process = topology.sampler == "serial" and topology.trainer == "local"
        if config.device == "cpu" or (is_one_process and not config.reanalysis_workers):
            return _Plan(resolution)
        if (sharing := self.probe.sharing) is GpuSharing.FULL:
            return _Plan(resolution)
        needs_ipc, has_one_context = (
            topology.sampler == "parallel",
            sharing is GpuSharing.NO_CONTEXT,
        )
        if config.learners > 1 and (needs_ipc or has_one_context):
            raise OptionError(f"--learners {config.learners}: {sharing}; use --learners 1")
        overrides, changes = overrides | {"backend": config.backend}, []
        if needs_ipc:
            overrides |= {"mode": "serial", "workers": None}
            changes.append("--mode serial")
        if config.reanalysis_workers and has_one_context:
            overrides |= {"reanalysis_workers": 0}
            changes.append("--reanalysis-workers 0")
        if config.ray:
            changes.append("the CPU for inference on this Ray node")
        notices = (f"Using {' and '.join(changes)}: {sharing}",) if changes else ()
        return _Plan(self.resolve(self.options | overrides), notices, can_share_gpu=False)
