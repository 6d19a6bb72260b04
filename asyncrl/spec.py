"""The layout of observations, actions and buffers, as data that a checkpoint can store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

# The bits of a step's `done_flags`. The env has auto-reset if either of the first two is set.
TERMINATED = 1
TRUNCATED = 2
LIFE_LOST = 4  # stops bootstrapping, but the episode and its return continue
SKIPPED = 8  # with TERMINATED: the env ignored the action and only reset, so it is not a step
AGENT_TRUNCATED = 16  # multi-agent envs: one of the agents has a final observation
DONE = TERMINATED | TRUNCATED

# Field names.
FINAL_PREFIX = "final_"  # of the fields that describe a truncated episode's last observation
ACTION_MASK = "obs.action_mask"
GLOBAL_STATE = "global_state"  # a multi-agent env's `state()`, for a central critic only
IS_ACTIVE = "is_active"  # per agent of a team: it acts in this step
AGENT_REWARDS = "agent_rewards"  # per agent: its reward in this step
RAW_REWARD = "raw_reward"  # before Gymnasium's `NormalizeReward`; returns are reported from it
AGENT_STEP_COUNT = "agent_step_count"  # in chunks whose rows may count as several steps

_OUTCOME_DTYPES = {"reward": "float32", "done_flags": "uint8"}
_UNBOUNDED = 1e9  # envs use a large number, such as the largest float, to mean no bound

type SpacePath = tuple[Any, ...]
"""The Dict keys and Tuple indices that lead to a leaf of a nested space."""

type EnvStatistics = dict[str, dict[str, Any]]
"""The `mean`, `var` and `count` of each of an env's normalizing wrappers, as built-in types."""

type Arrays = dict[str, Any]
"""NumPy arrays or torch tensors by field name, with one row per env or agent."""


class Field(NamedTuple):
    """The shape and dtype of one row of a buffer."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


type Schema = dict[str, Field]


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested observation or action.

    Attributes:
        kind: `numbers` is continuous and `categories` is discrete.
        shape: The stored shape, which is HWC for images.
        low, high: Flattened inclusive bounds, for actions and discrete observations.
        env_shape: The env's shape of an image that is not HWC, otherwise empty.
        may_be_table: An image's bounds allow features whose scales differ between its pixels.
    """

    kind: Literal["image", "numbers", "categories", "mask"]
    shape: tuple[int, ...]
    dtype: str
    path: SpacePath = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    env_shape: tuple[int, ...] = ()
    may_be_table: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def counts(self) -> list[int]:
        """The number of categories of each element of a discrete leaf."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    @property
    def is_bounded(self) -> np.ndarray:
        low, high = self.bounds
        return (low > -_UNBOUNDED) & (high < _UNBOUNDED)

    @cached_property
    def action_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """`offset` and `scale`, such that the env's action is `offset + scale * policy action`.

        They map -1 and 1 to the bounds. With one bound or none, `scale` is 1 and `offset` is as
        close to 0 as the bound allows.
        """
        low, high = (bound.astype(np.float64) for bound in self.bounds)
        bounded = self.is_bounded
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        offset = np.where(bounded, (start + end) / 2, np.clip(0, low + 1, high - 1))
        return offset, (end - start) / 2


@dataclass(frozen=True)
class Team:
    """Agents that share a policy. `spec` describes one of them."""

    name: str
    agents: tuple[str, ...]
    spec: EnvSpec


@dataclass(frozen=True)
class EnvSpec:
    """An env's observations and actions by field name.

    A single leaf is named `obs` or `action`; nested leaves append their path, as in `obs.image`.

    A multi-agent env has each team's fields under `get_team_field`, with an agent axis. An agent's
    fields change only when it is active, and then contain the whole outcome of its previous action.
    The env's reward is the mean of its agents' rewards.
    """

    observations: dict[str, Leaf]
    actions: dict[str, Leaf]
    frames_per_step: int = 1
    atari: bool = False  # the observation is a stack of resized screens, not the original env's
    teams: tuple[Team, ...] = ()
    sides: tuple[tuple[str, ...], ...] = ()  # groups of agents that compete with each other
    normalizes_reward: bool = False  # the env has a `NormalizeReward` wrapper
    has_mask_method: bool = False  # the action mask comes from the env's `action_masks()`

    @classmethod
    def from_teams(cls, teams: Sequence[Team], sides: Sequence[Sequence[str]]) -> EnvSpec:
        observations, actions = (
            {
                get_team_field(index, name): replace(leaf, shape=(len(team.agents), *leaf.shape))
                for index, team in enumerate(teams)
                for name, leaf in getattr(team.spec, attribute).items()
            }
            for attribute in ("observations", "actions")
        )
        return cls(observations, actions, teams=tuple(teams), sides=tuple(map(tuple, sides)))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> EnvSpec:
        """Invert `dataclasses.asdict`."""
        leaves: dict[str, Any] = {
            attribute: {name: Leaf(**leaf) for name, leaf in data[attribute].items()}
            for attribute in ("observations", "actions")
        }
        teams = [Team(**team | {"spec": cls.from_dict(team["spec"])}) for team in data["teams"]]
        return replace(cls(**data | leaves), teams=tuple(teams))

    @property
    def agents(self) -> list[str]:
        return [agent for team in self.teams for agent in team.agents]

    @property
    def representative_spec(self) -> EnvSpec:
        """The single-agent spec that defaults are selected for."""
        return max((team.spec for team in self.teams), key=lambda s: s.has_images, default=self)

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.observations.values())

    @property
    def step_fields(self) -> Schema:
        """The fields that an env writes after a step. The reward is unclipped."""
        fields = {name: Field(leaf.shape, leaf.dtype) for name, leaf in self.observations.items()}
        for index, team in enumerate(self.teams):
            for name, dtype in (_OUTCOME_DTYPES | {IS_ACTIVE: "bool"}).items():
                fields[get_team_field(index, name)] = Field((len(team.agents),), dtype)
            fields[AGENT_REWARDS] = Field((len(self.agents),), "float32")
        if self.normalizes_reward:
            fields[RAW_REWARD] = Field((), "float32")
        return fields | {name: Field((), dtype) for name, dtype in _OUTCOME_DTYPES.items()}

    @property
    def final_fields(self) -> Schema:
        """The last observation, which an env writes only for truncated rows."""
        return {FINAL_PREFIX + name: self.step_fields[name] for name in self.observations}

    @property
    def action_fields(self) -> Schema:
        """Policy actions: discrete ones start at 0, and continuous ones have bounds -1 and 1."""
        return {
            name: Field(leaf.shape, "int64" if leaf.kind == "categories" else "float32")
            for name, leaf in self.actions.items()
        }

    @property
    def fields(self) -> Schema:
        return self.step_fields | self.final_fields | self.action_fields

    def without_global_state(self) -> EnvSpec:
        leaves = {k: leaf for k, leaf in self.observations.items() if not is_global_state(k)}
        return replace(self, observations=leaves)

    def compute_team_means(self, agent_values: np.ndarray) -> dict[str, float]:
        """Average the [agents] `agent_values` over each team."""
        values = dict(zip(self.agents, agent_values.tolist(), strict=True))
        return {team.name: fmean(values[agent] for agent in team.agents) for team in self.teams}


@cache
def get_team_field(team_index: int, name: str) -> str:
    prefix = FINAL_PREFIX if name.startswith(FINAL_PREFIX) else ""
    return f"{prefix}team{team_index}/{name.removeprefix(FINAL_PREFIX)}"


def is_global_state(name: str) -> bool:
    return name.partition(".")[0] == GLOBAL_STATE


def encode_done_flags(terminated: Any, truncated: Any) -> int:
    return TERMINATED * bool(terminated) | TRUNCATED * bool(truncated)


def encode_batch_done_flags(
    terminated: np.ndarray, truncated: np.ndarray, life_lost: Any
) -> np.ndarray:
    """Combine [B] boolean arrays into [B] done flags."""
    return TERMINATED * terminated + TRUNCATED * truncated + LIFE_LOST * life_lost


def get_raw_rewards(fields: Arrays) -> Any:
    """Return the rewards of a step or a chunk that reported returns are the sum of."""
    return fields.get(RAW_REWARD, fields["reward"])


def get_row_bytes(schema: Schema) -> int:
    return sum(field.nbytes for field in schema.values())


def allocate_arrays(schema: Schema, row_count: int) -> Arrays:
    """Return a zeroed [row_count, ...] array for each field."""
    return {name: np.zeros((row_count, *shape), dtype) for name, (shape, dtype) in schema.items()}
