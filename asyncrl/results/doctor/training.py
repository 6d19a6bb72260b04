"""The training checks: a short run of each mode, backend and algorithm on each device."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from asyncrl.artifacts.metrics_file import MetricsRecord, is_finite_number
from asyncrl.errors import OptionError
from asyncrl.results.doctor.packages import format_missing_extra
from asyncrl.results.doctor.report import CheckResult
from asyncrl.results.timed_runs import run_training

_DISCRETE_ENV, _CONTINUOUS_ENV = "CartPole-v1", "Pendulum-v1"
_KERNEL_ENVS = {"maze": "dmlab_like", "minigrid": "MiniGrid-MemoryS7-v0", "atari": "ALE/Pong-v5"}
_ALGORITHM_ENVS = {
    "appo": _CONTINUOUS_ENV, "impala": _DISCRETE_ENV, "a2c": _DISCRETE_ENV, "apex": _DISCRETE_ENV,
    "sac": _CONTINUOUS_ENV, "td3": _CONTINUOUS_ENV, "es": _DISCRETE_ENV, "cmaes": _DISCRETE_ENV,
    "muzero": _DISCRETE_ENV,
}  # fmt: skip
_REPLAY_ALGORITHMS = ("apex", "sac", "td3", "muzero")
_EXTRA_MODULES = {"cuda": "numba_cuda", "envpool": "envpool"}  # by backend, which names its extra


class TrainingCheck(NamedTuple):
    device: str
    subject: str
    env: str = _DISCRETE_ENV
    backend: str = "gymnasium"
    mode: str = "auto"
    algo: str = "appo"

    @property
    def name(self) -> str:
        return f"{self.device}/{self.subject}"

    @property
    def flags(self) -> list[str]:
        options = {
            name: getattr(self, name) for name in ("env", "algo", "device", "backend", "mode")
        }
        if self.algo in _REPLAY_ALGORITHMS:
            options["replay-warmup"] = "0"
        if self.device == "cpu" and self.env in _KERNEL_ENVS.values():
            options["rollout"] = "8"  # a check needs three batches, and a preset's takes seconds
        return [token for name, value in options.items() for token in (f"--{name}", value)]


def select_training_checks(patterns: Sequence[str] = ()) -> list[TrainingCheck]:
    """Return the checks whose names contain any of `patterns`, or all if there are none."""
    checks = [*_iterate_checks("cpu"), *_iterate_checks("cuda")]
    for pattern in patterns:
        if not any(pattern in check.name for check in checks):
            examples = "cuda, cpu/mode/async, backend/native-maze or algo/sac"
            raise OptionError(f"--only {pattern!r} matches no check; try {examples}")
    return [check for check in checks if any(text in check.name for text in patterns or [""])]


def run_training_check(
    check: TrainingCheck, has_gpu: bool, seconds: float, timeout_seconds: float
) -> CheckResult:
    """Time `check` for `seconds` in steady state. It may take `timeout_seconds` in addition."""
    command = " ".join(["asyncrl train", *check.flags])
    if reason := _get_skip_reason(check, has_gpu):
        return CheckResult(check.name, "skipped", reason, command=command)
    timeout_seconds += seconds
    flags = [*check.flags, "--seconds", str(timeout_seconds)]  # ends it if this process is killed
    run = run_training(flags, timeout_seconds, seconds)
    if error := run.error or _find_non_finite_loss(run.records[-1]):
        return CheckResult(check.name, "failed", error, command=command, output=run.output)
    settings = f"{check.env}, {run.config['mode']}, {run.config['precision']}"
    detail = f"{run.steps_per_second:9,.0f} steps/s  {settings}"
    return CheckResult(check.name, "passed", detail, round(run.steps_per_second, 1), command)


def _iterate_checks(device: str) -> Iterator[TrainingCheck]:
    for mode in "serial", "sync", "async":
        yield TrainingCheck(device, f"mode/{mode}", mode=mode)
    mode = "serial" if device == "cpu" else "auto"  # one process starts in half the time
    make_check = partial(TrainingCheck, device, mode=mode)
    yield make_check("backend/gymnasium", _KERNEL_ENVS["minigrid"])
    yield make_check("backend/ale-py", _KERNEL_ENVS["atari"])
    yield make_check("backend/envpool", backend="envpool")
    for backend in ("native", "cuda") if device == "cuda" else ("native",):
        for label, env in _KERNEL_ENVS.items():
            yield make_check(f"backend/{backend}-{label}", env, backend)
    for algo, env in _ALGORITHM_ENVS.items():
        yield make_check(f"algo/{algo}", env, algo=algo)


def _get_skip_reason(check: TrainingCheck, has_gpu: bool) -> str | None:
    if check.device == "cuda" and not has_gpu:
        return "no usable GPU"
    if check.backend in _EXTRA_MODULES and not find_spec(_EXTRA_MODULES[check.backend]):
        return format_missing_extra(check.backend)
    return None


def _find_non_finite_loss(record: MetricsRecord) -> str | None:
    for name, value in record.items():
        if "loss" in name and not is_finite_number(value):
            return f"{name} is {value}"
    return None
