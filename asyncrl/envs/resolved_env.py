"""What is known about an env before any worker creates it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from asyncrl.envs.validation import ValidatingAdapter
from asyncrl.errors import OptionError, require_extra
from asyncrl.protocols import EnvFactory, VecEnv
from asyncrl.spec import ACTION_MASK, EnvSpec, EnvStatistics, Leaf

_MIN_CUDA_ENVS = 128  # a step of fewer kernel envs leaves most of a GPU idle


@dataclass(frozen=True)
class ResolvedEnv:
    """An env's spec, and a `VecEnv` factory for each backend that supports it.

    Attributes:
        backends: In order of preference: those verified against the original env, fastest first.
        make_original: Creates the env as a user would, without an adapter.
        ignored_keys: The observation keys that the agent does not receive.
        env_multiple: The number of envs in a batch must be a multiple of this.
        native_unsupported_reason: Why there is no native backend for these Atari settings.
        time_limit: The `max_cycles` of a multi-agent env.
        make_simulator: Returns the `Simulator` of an env that has kernels.
        find_cuda_mismatch: Runs its CUDA and CPU kernels, and describes any difference.
    """

    spec: EnvSpec
    backends: dict[str, EnvFactory]
    make_original: partial
    ignored_keys: tuple[str, ...] = ()
    env_multiple: int = 1
    native_unsupported_reason: str = ""
    time_limit: int | None = None
    make_simulator: Callable[[], Any] | None = None
    find_cuda_mismatch: Callable[[], str | None] | None = None

    def with_stored_spec(self, stored: EnvSpec) -> ResolvedEnv:
        """Return this env with the observation leaves that a run was trained on.

        Raises:
            OptionError: If the env's spaces differ from the run's.
        """
        spec = replace(stored, normalizes_reward=self.spec.normalizes_reward)
        if spec == self.spec:
            return self
        if not _can_adopt_spec(self.spec, spec):
            raise OptionError("the env's spaces are not those that this run was trained on")
        backends: dict[str, EnvFactory] = {
            name: partial(factory.func, *(spec if x is self.spec else x for x in factory.args))
            for name, factory in self.backends.items()
            if isinstance(factory, partial) and any(x is self.spec for x in factory.args)
        }
        return replace(self, spec=spec, backends=backends)

    def get_frozen_backend(self, backend: str, statistics: EnvStatistics) -> EnvFactory:
        """Return a factory for evaluation, whose envs' normalizing wrappers keep `statistics`."""
        return partial(_create_frozen_envs, self.backends[backend], statistics)

    def is_cuda_efficient(self, env_count: int) -> bool:
        """Return whether `auto` may run `env_count` envs on the CUDA backend."""
        is_large = env_count >= _MIN_CUDA_ENVS
        return "cuda" in self.backends and (is_large or "native" not in self.backends)

    def select_backend(self, requested: str, allow_cuda: bool) -> str:
        """Validate the `requested` backend, or resolve `auto` to the fastest allowed one."""
        can_compile = "native" not in self.backends or find_spec("numba_cuda") is not None
        if requested == "auto":
            return next(
                name for name in self.backends if name != "cuda" or (allow_cuda and can_compile)
            )
        if requested not in self.backends:
            reason = self.native_unsupported_reason and f" ({self.native_unsupported_reason})"
            available = " or ".join(self.backends)
            raise OptionError(f"this env has no {requested} backend{reason}; use {available}")
        if requested == "envpool":
            self.backends[requested](1)  # rejects a missing extra or task before any worker starts
        if requested == "cuda" and not allow_cuda:
            raise OptionError("--backend cuda needs a GPU, with --device cuda")
        if requested == "cuda" and not can_compile:
            require_extra("--backend cuda", "numba_cuda", "cuda")
        return requested


def _create_frozen_envs(make_envs: EnvFactory, statistics: EnvStatistics, env_count: int) -> VecEnv:
    envs = make_envs(env_count)
    if isinstance(envs, ValidatingAdapter):
        envs.freeze_statistics(statistics)
    return envs


def _can_adopt_spec(current: EnvSpec, stored: EnvSpec) -> bool:
    """Return whether the specs differ only in how they encode the same observations."""
    leaves = dict(current.observations)
    if current.has_mask_method and ACTION_MASK not in stored.observations:
        del leaves[ACTION_MASK]
        current = replace(current, has_mask_method=False)
    if current.teams:  # their leaves determine the env's
        pairs = zip(current.teams, stored.teams, strict=False)
        teams = [replace(a, spec=b.spec) for a, b in pairs if _can_adopt_spec(a.spec, b.spec)]
        is_complete = len(teams) == len(current.teams)
        return is_complete and EnvSpec.from_teams(teams, current.sides) == stored
    return (
        not current.atari
        and replace(current, observations=stored.observations) == stored
        and leaves.keys() == stored.observations.keys()
        and all(_is_same_box(leaf, stored.observations[name]) for name, leaf in leaves.items())
    )


def _is_same_box(current: Leaf, stored: Leaf) -> bool:
    """Return whether both leaves are equal, or are float encodings of Boxes with one shape."""
    first, second = ((leaf.path, leaf.env_shape or leaf.shape) for leaf in (current, stored))
    are_floats = all(leaf.dtype.startswith("float") for leaf in (current, stored))
    return current == stored or (are_floats and first == second)
