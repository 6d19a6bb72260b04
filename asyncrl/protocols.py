"""The interfaces between envs, the sampler and the learner.

In shapes, T is the rollout length, B the number of envs in a chunk, and N the rows of a batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NotRequired, Protocol, TypedDict, runtime_checkable

import numpy as np

from asyncrl.config import Config, Options
from asyncrl.spec import Arrays, EnvSpec, Schema

if TYPE_CHECKING:  # rollout workers import this module and never load torch
    from torch import Tensor, nn

    from asyncrl.parallel.supervisor import Supervisor


class VecEnv(Protocol):
    """A batch of envs that writes to arrays owned by its caller, laid out as `spec.fields`."""

    spec: EnvSpec

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        """Reset each env from its entry in the [B] uint64 `seeds`; write observations to `out`."""

    def step(self, actions: Arrays, out: Arrays) -> None:
        """Apply the [B, ...] `actions`; write rewards, done flags and next observations to `out`.

        An env whose episode ends resets in the same step. If the episode was truncated, its last
        observation is written to the `final_` fields.
        """

    def close(self) -> None: ...


@runtime_checkable
class DeferringVecEnv(Protocol):
    """A `VecEnv` that does not wait for the device in `step` if its buffers are tensors."""

    def flush_steps(self) -> None:
        """Wait for the steps so far, report their `info`, and raise `RunError` for invalid ones."""


type EnvFactory = Callable[[int], VecEnv]
"""Creates a `VecEnv` with the specified number of envs."""


class Actor(ABC):
    """Selects actions, and declares the fields that the sampler records for its algorithm.

    A `step` contains the env's `step_fields`, each [N, ...], and `state`, the [N, state_size]
    recurrent state that `act` returned for the same envs one step earlier. In training it also
    contains `env`, the [N] global env indices, if `fields` does.

    Attributes:
        model: Everything that is published as weights, including normalizers.
        fields: The contents of a chunk: fields of the step, of `act`'s result, and the `final_`
            fields of `evaluate_final_observation`.
        state_size: Width of the recurrent state.
        waits_for_device: True if `act` synchronizes with the GPU, so that it cannot be captured in
            a CUDA graph.
    """

    model: nn.Module
    fields: Schema
    state_size: int = 0
    waits_for_device: bool = False

    @abstractmethod
    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        """Return the actions and other recorded fields, each [N, ...], and the next state."""

    def evaluate_final_observation(self, step: Arrays) -> Arrays:
        """Return the `final_` fields for a `step` with the last observations of truncations."""
        return {}

    def on_weights_updated(self) -> None:  # noqa: B027 (optional hook)
        """Called after `model` has loaded a new policy version."""


@dataclass(frozen=True)
class Chunk:
    """T steps of a group of B envs, in the sampler's trajectory buffer.

    Timestep t contains the observation and action of step t, so that action's reward and done flags
    are at timestep t + 1. Timestep T supplies those and the bootstrap value; its action is unused.
    """

    storage: Arrays  # the whole trajectory buffer, each field [rows, ...]
    row_indices: Tensor  # [T + 1, B] evenly spaced indices into `storage`
    env_slice: slice  # global env indices
    policy_version: int  # of the oldest weights that produced the data
    release: Callable[[], None]  # returns the slot to the sampler

    def get_views(self) -> Arrays:
        """Return each field as [T + 1, B, ...], without a copy."""
        first, last = int(self.row_indices[0, 0]), int(self.row_indices[-1, -1])
        stride = (last - first) // (self.row_indices.numel() - 1)
        return {
            name: field[first : last + 1 : stride].unflatten(0, self.row_indices.shape)
            for name, field in self.storage.items()
        }


class Sampler(Protocol):
    """Produces chunks. Free slots are the only back-pressure: they bound memory and policy lag."""

    def acquire_chunk(self) -> Chunk:
        """Block until a chunk is complete, and return the oldest."""

    def publish_weights(self, version: int) -> None:
        """Use the learner's current weights, labelled `version`, for subsequent steps."""

    def get_busy_seconds(self) -> dict[str, float]:
        """Return the cumulative busy time of each stage, averaged over its processes."""

    def close(self) -> None: ...


class Feed(Protocol):
    """The interface of a batcher, which turns chunks into batches and releases the chunks."""

    @property
    def nbytes(self) -> int:
        """The batcher's maximum memory use."""

    def needs_chunk(self) -> bool: ...

    def add_chunk(self, chunk: Chunk) -> None: ...

    def get_batch(self) -> Any:
        """Return the argument of `Algorithm.update`."""

    def release_batch(self) -> None: ...


class ProcessGroup(Protocol):
    """Data-parallel learners, which each own a shard of the envs and make identical updates."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce a contiguous `tensor` in place, and return it."""


@dataclass(frozen=True)
class EpisodeUpdate:
    """The episodes in one batch of all ranks. A start is the run's step count at that timestep."""

    returns: np.ndarray  # [T, B] of each step's episode, including that step
    starts: np.ndarray  # [T, B] of each step's episode
    done_flags: np.ndarray  # [T, B]
    current_starts: np.ndarray  # [envs] after the batch; infinite for an env without a chunk yet
    end_step: int  # later than the start of every episode that has ended
    steps_per_timestep: int

    def select_envs(self, envs: slice) -> EpisodeUpdate:
        columns = (array[:, envs] for array in (self.returns, self.starts, self.done_flags))
        returns, starts, done_flags = columns
        return replace(
            self, returns=returns, starts=starts, done_flags=done_flags,
            current_starts=self.current_starts[envs],
        )  # fmt: skip


class Algorithm(ABC):
    """Owns an actor and a batcher, and updates the actor's model.

    A subclass's constructor calls this one, then sets `actor` and `batcher`.

    Attributes:
        option_groups: The `asyncrl.config` groups that it reads, in addition to `COMMON_GROUPS`.
            Any other option that the user sets is named in a warning and ignored. The default is
            all groups.
        mutable_hyperparameters: The options that population-based training mutates. If there are
            none, `--policies` is rejected.
        single_agent_only: True if it cannot train a team of a multi-agent env.
        version: The number of updates so far, which labels the published weights.
    """

    option_groups: tuple[type, ...] = (Config,)
    mutable_hyperparameters: tuple[str, ...] = ()
    single_agent_only: bool = False

    actor: Actor
    batcher: Feed
    version: int = 0

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        """`env_count` is the size of this rank's shard of `config.envs`."""
        self.config, self.spec, self.peers = config, spec, peers

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        """Return options that override the env's preset, but not the user's options."""
        return {}

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        """Return the options of its groups and `COMMON_GROUPS` that `config` leaves unread."""
        return set()

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        """Adjust the options that are not in `user_options` to the rest, or raise `OptionError`."""
        return config

    @staticmethod
    @abstractmethod
    def make_actor(config: Config, spec: EnvSpec) -> Actor:
        """Create an actor without a learner, for inference workers and for evaluation."""

    @abstractmethod
    def update(self, batch: Any, steps: int) -> dict[str, float]:
        """Train on the batcher's `batch`, after `steps` env steps of the run; return metrics."""

    def set_hyperparameters(self, config: Config) -> None:
        """Adopt `config`, which has new values of `mutable_hyperparameters`."""
        self.config = config

    def record_episodes(self, update: EpisodeUpdate) -> dict[str, float]:
        """Called after each update on new steps. The result is added to the update's metrics."""
        return {}

    def get_reported_returns(self) -> Sequence[float] | None:
        """Return the recent episode returns that the run reports, or None to use all envs."""
        return None

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return tensors and built-in types, with the actor's fp32 weights under `model`.

        It must be equal on all ranks.
        """

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@runtime_checkable
class Delegating(Protocol):
    """An algorithm that runs supervised worker processes."""

    def start_workers(self, supervisor: Supervisor, make_actor: Callable[[], Actor]) -> None:
        """Called after the state is loaded. The workers are stopped with the learner.

        Args:
            supervisor: Starts the workers. Call its `poll_workers` in each update.
            make_actor: Call it in a worker to configure torch there and create an untrained actor.
        """


class LearnerState(TypedDict):
    """`Learner.state_dict`. It also contains the other entries of `Algorithm.state_dict`."""

    steps: int
    episodes: int
    recent_returns: list[float]
    episode_order: NotRequired[list[Any]]
    model: NotRequired[dict[str, Tensor]]  # a population has the next three instead
    members: NotRequired[list[dict[str, Any]]]
    best_member: NotRequired[int]
    lineage: NotRequired[str]
