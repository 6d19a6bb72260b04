"""The options of a training run, in groups.

`Config` inherits every group, so flags, TOML keys and attributes are flat. A component is annotated
with the group that it reads, and a group inherits the groups that it depends on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple

type Options = dict[str, Any]
"""A subset of `Config`'s fields, by name."""

Backend = Literal["auto", "gymnasium", "native", "cuda", "envpool"]


class Range(NamedTuple):
    """The valid values of a numeric option. An option without one must be `POSITIVE`."""

    description: str
    contains: Callable[[float], bool]


POSITIVE = Range("positive", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Range("zero or more", lambda value: 0 <= value < math.inf)
FRACTION = Range("between 0 and 1", lambda value: 0 <= value <= 1)
FINITE = Range("finite", math.isfinite)


class Trait(Enum):
    FIXED = auto()
    """Cannot change when a run resumes."""
    PER_SESSION = auto()
    """Is resolved again when a run resumes, unless the user set it."""
    BOOKKEEPING = auto()
    """Does not distinguish experiments: runs that differ only in it share a curve."""


FIXED, PER_SESSION, BOOKKEEPING = Trait


class BuiltInModules(NamedTuple):
    """The names that an option accepts in addition to an import path, `module:Class`."""

    names: tuple[str, ...]


ENCODERS = BuiltInModules(("auto", "mlp", "cnn", "impala", "nature", "resnet"))
CORES = BuiltInModules(("lstm", "gru", "none"))


@dataclass(frozen=True)
class RunConfig:
    env: Annotated[str, FIXED] = ""
    """dmlab_like, a Gymnasium id, or module:callable."""
    env_kwargs: Annotated[dict[str, Any], FIXED] = field(default_factory=dict)
    """Keyword arguments of the env."""
    algo: Annotated[str, FIXED] = "appo"
    """appo, impala, a2c, apex, sac, td3, es, cmaes, muzero, or a custom module:Class."""
    run_dir: Annotated[str | None, BOOKKEEPING] = None
    """The run directory; an existing run resumes. By default, a new directory in runs/."""
    seed: Annotated[int, NON_NEGATIVE, BOOKKEEPING] = 0
    """Seeds the envs, the weights and the actions."""
    checkpoint_seconds: Annotated[float, BOOKKEEPING] = 60
    """Interval between checkpoints."""


@dataclass(frozen=True)
class StopConfig:
    steps: Annotated[int | None, BOOKKEEPING] = None
    """Stop when the run has this many steps in total."""
    seconds: Annotated[float | None, PER_SESSION, BOOKKEEPING] = None
    """Stop after training this long since the start or resume. 540 if no limit is set."""
    target_return: Annotated[float | None, FINITE, BOOKKEEPING] = None
    """Stop when the mean return of the latest 100 or more episodes reaches this."""


@dataclass(frozen=True)
class DeviceConfig:
    device: Annotated[Literal["auto", "cpu", "cuda"], PER_SESSION] = "auto"
    """The device that runs the network."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], PER_SESSION] = "auto"
    """auto selects bf16 if the hardware supports it and the network is large enough to benefit."""


@dataclass(frozen=True)
class BatchConfig:
    envs: int = 64
    """Total number of envs."""
    rollout: int = 32
    """Steps per env in a batch, and the length of backpropagation through time."""
    minibatch: int = 1024
    """Steps per gradient update."""

    @property
    def batch_size(self) -> int:
        return self.envs * self.rollout


@dataclass(frozen=True)
class TopologyConfig(DeviceConfig, BatchConfig):
    mode: Annotated[Literal["auto", "async", "sync", "serial"], PER_SESSION] = "auto"
    """async samples while it learns; sync is parallel and on-policy; serial is one process."""
    backend: Annotated[Backend, PER_SESSION] = "auto"
    """The env's implementation: its original package, CPU kernels, CUDA kernels or EnvPool."""
    workers: Annotated[int | None, PER_SESSION] = None
    """Processes that step envs. By default, as many as the allowed cores can run."""
    ring: int = 2
    """Env groups per rollout worker: one steps while the others wait for inference."""
    stall_seconds: Annotated[float, BOOKKEEPING] = 120
    """Heartbeat timeout, after which a worker is restarted."""
    learners: int = 1
    """Data-parallel learner processes, each with a shard of the envs and, on CUDA, one GPU."""
    ray: str | None = None
    """Sample on the Ray cluster at this address; local starts one."""


@dataclass(frozen=True)
class PopulationConfig:
    policies: Annotated[int, FIXED] = 1
    """Population size for population-based training."""
    policy_lrs: Annotated[tuple[float, ...], FIXED] = ()
    """The members' initial learning rates. By default, hyperparameters are randomly perturbed."""
    generation_steps: Annotated[int, NON_NEGATIVE] = 100_000
    """Steps per member between selections. With 0, members train independently."""


@dataclass(frozen=True)
class MultiAgentConfig:
    teams: Annotated[Literal["named", "one", "each"], FIXED] = "named"
    """Which agents share a policy: those with one prefix, as red_0 and red_1; all; or none."""
    self_play: Annotated[int, NON_NEGATIVE, FIXED] = 0
    """Keep this many past policy versions as opponents in half of the envs."""
    self_play_steps: int = 50_000
    """Steps between the stored policy versions."""


@dataclass(frozen=True)
class TrackingConfig:
    wandb: Annotated[str | None, BOOKKEEPING] = None
    """Track the run in this wandb project."""
    wandb_entity: Annotated[str | None, BOOKKEEPING] = None
    """The wandb user or team."""
    wandb_group: Annotated[str | None, BOOKKEEPING] = None
    """The wandb group."""
    wandb_tags: Annotated[tuple[str, ...], BOOKKEEPING] = ()
    """Tags for the wandb run."""
    tensorboard: Annotated[bool, BOOKKEEPING] = False
    """Write TensorBoard events to the run directory."""
    eval_seconds: Annotated[float | None, BOOKKEEPING] = None
    """Interval between evaluations during training, which use separate seeds."""
    eval_episodes: Annotated[int, BOOKKEEPING] = 20
    """Episodes per evaluation."""
    eval_video: Annotated[bool, BOOKKEEPING] = False
    """Record a video of one episode per evaluation."""
    energy: Annotated[bool, BOOKKEEPING] = False
    """Add energy and CO2 to the run's summary, with codecarbon."""


@dataclass(frozen=True)
class ModelConfig(DeviceConfig):
    encoder: Annotated[str, ENCODERS, FIXED] = "auto"
    """cnn (sees every pixel), impala, nature, resnet, mlp, or a custom module:Class."""
    hidden: Annotated[tuple[int, ...], FIXED] = (256,)
    """Widths of the encoder's fully connected layers."""
    activation: Annotated[Literal["relu", "tanh"], FIXED] = "relu"
    """The activation after each fully connected layer."""
    core: Annotated[str, CORES, FIXED] = "lstm"
    """The recurrent core: lstm, gru, none, or a custom module:Class."""
    core_size: Annotated[int, FIXED] = 256
    """Hidden size of the core."""
    critic: Annotated[Literal["shared", "separate", "central"], FIXED] = "shared"
    """separate adds a value network; central also feeds it the env's state() (MAPPO)."""
    previous_action: Annotated[bool, FIXED] = False
    """Add the previous action to the core's input."""
    previous_reward: Annotated[bool, FIXED] = False
    """Add the previous reward to the core's input."""
    normalize_observations: Annotated[bool, FIXED] = True
    """Standardize continuous observations by their running mean and variance."""
    normalize_pixels: Annotated[bool, FIXED] = False
    """Standardize each pixel separately, which removes a static background."""
    scale_invariant: Annotated[bool, FIXED] = True
    """Rescale very small observations and very small or large rewards for training."""


@dataclass(frozen=True)
class OptimizerConfig(StopConfig):
    lr: Annotated[float, NON_NEGATIVE] = 5e-4
    """Adam's learning rate."""
    lr_schedule: Literal["constant", "linear", "halving", "kl"] = "constant"
    """linear decays to zero at --steps, halving to a tenth; kl adapts it to --kl-target."""
    halving_steps: int = 500_000
    """Half-life of the halving schedule, in steps."""
    kl_target: float = 0.01
    """The kl schedule's target KL divergence per batch."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""


@dataclass(frozen=True)
class ReturnConfig:
    gamma: Annotated[float, FRACTION] = 0.99
    """Discount factor per step."""
    reward_clip: Annotated[float, NON_NEGATIVE] = 0.0
    """Clip training rewards to this magnitude, unless it is 0. Reported returns are unclipped."""


@dataclass(frozen=True)
class LossWeightConfig:
    entropy: Annotated[float, NON_NEGATIVE] = 0.005
    """Weight of the entropy bonus."""
    value_weight: Annotated[float, NON_NEGATIVE] = 0.5
    """Weight of the value loss."""


@dataclass(frozen=True)
class OnPolicyConfig(LossWeightConfig, ReturnConfig, ModelConfig, BatchConfig):
    epochs: int = 1
    """Passes over each batch of envs x rollout steps."""
    advantage: Literal["gae", "vtrace"] = "gae"
    """vtrace corrects the targets for policy lag."""
    gae_lambda: Annotated[float, FRACTION] = 0.95
    """Trace decay, for both advantage estimators."""
    clip: float = 0.2
    """PPO's clip range for the probability ratio."""
    adapt_gamma: bool = True
    """Lower the default gamma if episodes are truncated early. Setting --gamma turns it off."""
    normalize_returns: Annotated[bool, FIXED] = True
    """Learn values in units of the returns' running mean and variance."""
    recenter_returns: bool = False
    """Take that mean from the latest batch alone, so that all values track a drift immediately."""
    rotation: int = 1
    """Env groups that supply the batch in turn, each with its last rotation x rollout steps."""

    @property
    def sequence_length(self) -> int:
        """Consecutive steps that stay together when a batch is shuffled."""
        needs_sequences = self.core != "none" or self.advantage == "vtrace" or self.rotation > 1
        return self.rollout * self.rotation if needs_sequences else 1


@dataclass(frozen=True)
class ReplayConfig(ReturnConfig, BatchConfig):
    replay_size: int = 1_000_000
    """Capacity of the replay buffer of apex, sac, td3 and muzero, in steps."""
    replay_ratio: float = 8
    """Replayed steps per collected step."""
    replay_warmup: Annotated[int, NON_NEGATIVE] = 1000
    """Steps to collect before learning. A resumed run may wait for a tenth of the capacity."""
    n_step: int = 3
    """Rewards in a target before it bootstraps."""
    priority: Annotated[float, NON_NEGATIVE] = 0.0
    """Priority exponent: steps are sampled in proportion to their error to this power."""
    importance_exponent: Annotated[float, FRACTION] = 1.0
    """Exponent of the weights that correct for --priority. Below 1, values are biased."""
    normalize_rewards: Annotated[bool, FIXED] = False
    """Learn values in units of the rewards' running scale. The built-in algorithms enable it."""
    target_period: int = 200
    """Updates by which the target network lags."""


@dataclass(frozen=True)
class ExplorationConfig:
    exploration: Annotated[float, NON_NEGATIVE] = 0.1
    """apex: the largest epsilon. td3, es and cmaes: the standard deviation of the noise."""
    exploration_steps: Annotated[int, NON_NEGATIVE] = 0
    """apex and td3: steps over which exploration decays from 1 to --exploration."""
    evaluation_exploration: Literal["final", "scheduled"] = "final"
    """apex and td3: a saved agent explores as at the end of the decay, or as when it was saved."""


@dataclass(frozen=True)
class QLearningConfig(ExplorationConfig, ModelConfig, BatchConfig):
    double: bool = True
    """apex: select the target's action with the online network (double Q-learning)."""
    dueling: Annotated[bool, FIXED] = True
    """apex: learn the state value and the advantages separately."""
    atoms: Annotated[int, FIXED] = 1
    """apex: with more than 1, learn a return distribution over this many atoms (C51)."""
    value_range: Annotated[float, NON_NEGATIVE, FIXED] = 0
    """apex: the atoms span at least minus this to plus this, and widen to cover the returns."""
    exploration_spread: Annotated[float, NON_NEGATIVE] = 7
    """apex: the envs raise epsilon to powers from 1 to 1 + this."""
    exploration_persistence: Annotated[float, FRACTION] = 0.0
    """apex: the probability that an env's random action repeats on the next step."""


@dataclass(frozen=True)
class MuZeroConfig(LossWeightConfig, ReturnConfig, ModelConfig):
    search: Literal["gumbel", "puct"] = "gumbel"
    """muzero: gumbel improves the policy with few simulations; puct, the original, needs more."""
    simulations: int = 16
    """muzero: search simulations per action."""
    value_support: Annotated[Literal["unbiased", "squashed"], FIXED] = "unbiased"
    """muzero: squashed, as in the paper, underweights rare large returns and has a fixed range."""
    unroll: int = 5
    """muzero: steps for which the model is unrolled in training."""
    reanalysis: Annotated[float, FRACTION] = 0.0
    """muzero: the fraction of each minibatch that is searched again with recent weights."""
    reanalysis_workers: Annotated[int, NON_NEGATIVE] = 0
    """muzero: total reanalysis processes. The learner does the remainder."""


@dataclass(frozen=True)
class Config(
    MuZeroConfig, QLearningConfig, ExplorationConfig, ReplayConfig, OnPolicyConfig,
    LossWeightConfig, ReturnConfig, OptimizerConfig, ModelConfig, TrackingConfig, MultiAgentConfig,
    PopulationConfig, TopologyConfig, DeviceConfig, BatchConfig, StopConfig, RunConfig,
):  # fmt: skip
    """Train an agent. Each env has a preset, which overrides many of the defaults shown here."""


COMMON_GROUPS = (
    RunConfig, StopConfig, TopologyConfig, PopulationConfig, MultiAgentConfig, TrackingConfig,
    ModelConfig,
)  # fmt: skip
"""The groups that apply to every algorithm. `Algorithm.option_groups` adds to them."""
