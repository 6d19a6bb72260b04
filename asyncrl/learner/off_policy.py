"""The base of algorithms with a replay buffer. It stores steps and enforces the replay ratio."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import Config, Options, RunConfig
from asyncrl.errors import OptionError
from asyncrl.learner.batch_statistics import update_normalizers
from asyncrl.learner.batchers import Batch, FifoBatcher
from asyncrl.learner.optimizer import Optimizer, compute_lr
from asyncrl.learner.replay.buffer import ReplayBuffer
from asyncrl.learner.replay.reward_scale import RewardScale
from asyncrl.learner.replay.storage import to_tensor
from asyncrl.models.normalizer import RunningMeanStd
from asyncrl.models.off_policy_actor import OffPolicyActor
from asyncrl.models.validation import require_feedforward
from asyncrl.protocols import Algorithm, Chunk, ProcessGroup
from asyncrl.spec import Arrays, EnvSpec, get_row_bytes
from asyncrl.utils.arrays import to_numpy
from asyncrl.utils.cuda_graph import CudaGraphFunction
from asyncrl.utils.torch_private import TreeSpec, tree_flatten, tree_map, tree_unflatten

_REFILL_FRACTION = 0.1  # of the replay buffer, which a resumed run fills before it trains
_MAX_PREFETCH, _PREFETCH_BYTES = 8, 1 << 22  # limits on the minibatches that are sampled at once


class ReplayBatcher(FifoBatcher):
    """Copies each chunk to `replay`. Its batch contains the newly collected steps."""

    def __init__(self, replay: ReplayBuffer, reward_scale: RewardScale, env_count: int) -> None:
        super().__init__(env_count)
        self.replay, self._reward_scale, self.nbytes = replay, reward_scale, replay.nbytes

    def add_chunk(self, chunk: Chunk) -> None:
        super().add_chunk(chunk)
        envs, views = self.get_local_env_indices(chunk), chunk.get_views()
        rewards, done_flags = to_numpy(views["reward"]), to_numpy(views["done_flags"])
        self.replay.add_steps(envs, views | {"reward": rewards, "done_flags": done_flags})
        self._reward_scale.add_rewards(envs, rewards[1:], done_flags[1:])


class OffPolicy(Algorithm):
    """Trains on `replay_ratio` replayed steps per collected step.

    The sampler's slots are released only after those updates, so it cannot run ahead.

    Attributes:
        parts: The optimizers and target networks to checkpoint. The actor's optimizer is first.
        reward_scale: The unit of a minibatch's `returns`, and of `learn`'s metric `value`.
        policy_update_interval: `learn` may branch on `version` modulo this, but not otherwise,
            because each phase is captured as one CUDA graph.
    """

    actor: OffPolicyActor
    batcher: ReplayBatcher
    parts: dict[str, Any]
    mutable_hyperparameters = ("lr",)
    policy_update_interval = 1

    def __init__(self, config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int) -> None:
        super().__init__(config, spec, peers, env_count)
        self.actor = self.make_actor(config, spec)
        self.reward_scale = self.make_reward_scale(config, env_count)
        replay = self.make_replay(config, spec, env_count)
        self.batcher = ReplayBatcher(replay, self.reward_scale, env_count)
        self._local_minibatch_size = len(range(peers.rank, config.minibatch, peers.world_size))
        self._collected_steps = 0  # in this training session
        self._refill_steps = 0.0
        self._replay_credit = 0.0  # replayed steps that are due, less than a minibatch
        self._metrics: dict[str, float] = {}
        self._rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        self._graphs: dict[int, tuple[CudaGraphFunction, list[str]]] = {}
        minibatch_bytes = get_row_bytes(spec.fields) * config.minibatch
        self._prefetch_count = min(max(1, _PREFETCH_BYTES // minibatch_bytes), _MAX_PREFETCH)

    @abstractmethod
    def learn(self, batch: Any) -> dict[str, Tensor]:
        """Train on one minibatch of N steps from `compute_targets`.

        The minibatch's `weights` sum to 1 over all ranks; with priorities, in expectation.

        Returns:
            [N] metrics by name. `error` is required, and sets each step's priority.
        """

    @staticmethod
    @abstractmethod
    def make_actor(config: Config, spec: EnvSpec) -> OffPolicyActor: ...

    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        return {"core": "none", "activation": "relu", "lr_schedule": "constant"}

    @classmethod
    def get_unused_options(cls, config: Config) -> set[str]:
        if Config in cls.option_groups:  # a subclass that declares no groups may read any option
            return set()
        return {"critic"} if config.priority else {"critic", "importance_exponent"}

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        require_feedforward(config)
        if config.lr_schedule == "kl":
            raise OptionError(
                f"--algo {config.algo} has no --lr-schedule kl; use linear or halving"
            )
        return config

    def make_replay(self, config: Config, spec: EnvSpec, env_count: int) -> ReplayBuffer:
        return ReplayBuffer(config, spec, env_count, device=config.device)

    def make_reward_scale(self, config: Config, env_count: int) -> RewardScale:
        return RewardScale(config, env_count)

    def sample_batch(self, minibatch_count: int) -> tuple[np.ndarray, Any]:
        """Sample this rank's shard of `minibatch_count` minibatches, concatenated.

        Returns:
            The rows' indices in the replay buffer, and a named tuple with `weights` and `returns`.
            Its fields are NumPy arrays, or tensors if they were gathered on the GPU.
        """
        uniforms = self._rng.random((minibatch_count, self._local_minibatch_size))
        rows = self.batcher.replay.sample_indices(uniforms)
        return rows, self.batcher.replay.get_transitions(rows)

    def compute_targets(self, batch: Any) -> Any:
        """Convert the tensors of `sample_batch` to inputs of `learn`, with one row per step."""
        return batch

    def record_metrics(self, rows: np.ndarray, metrics: list[Arrays]) -> None:
        """Write to the replay buffer what `learn` returned for the minibatches at `rows`."""
        if self.config.priority:
            errors = torch.cat([minibatch["error"] for minibatch in metrics])
            self.batcher.replay.update_priorities(rows, to_numpy(errors))

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        """Yield the observation normalizers to update, each with the name of its field."""
        return self.actor.model.encoder.input_layer.iterate_normalizers()

    def update(self, batch: Batch, steps: int) -> dict[str, float]:
        config = self.config
        update_normalizers(self.peers, self.iterate_normalizers(), batch)
        self.reward_scale.update(self.peers)
        decay = max(0.0, 1 - steps / config.exploration_steps) if config.exploration_steps else 0
        self.actor.model.exploration.fill_(config.exploration + (1 - config.exploration) * decay)
        if not self._collected_steps:  # training on a few episodes' first steps ruins a good policy
            self._refill_steps = min(steps, config.replay_size * _REFILL_FRACTION)
        self._collected_steps += config.batch_size
        warmup_steps = max(config.replay_warmup, self._refill_steps)
        is_warming_up = self._collected_steps < warmup_steps or self.batcher.replay.is_empty
        if self.peers.sum(torch.tensor([is_warming_up], dtype=torch.int64)):
            return {}  # all ranks wait for any that was restarted
        lr = compute_lr(config, steps)
        for component in self.parts.values():
            if isinstance(component, Optimizer):
                component.lr.fill_(lr)
        self._replay_credit += config.batch_size * config.replay_ratio
        update_count, self._replay_credit = divmod(self._replay_credit, config.minibatch)
        metrics: Arrays = {}
        for remaining_count in range(int(update_count), 0, -self._prefetch_count):
            metrics |= self._train_minibatches(min(self._prefetch_count, remaining_count))
        if "value" in metrics:
            metrics["value"] = metrics["value"] * self.reward_scale.value
        if metrics:
            sums = self.peers.sum(torch.stack([values.sum() for values in metrics.values()]))
            self._metrics |= dict(zip(metrics, (sums / config.minibatch).tolist(), strict=True))
        return self._metrics | {"lr": lr}

    def set_hyperparameters(self, config: Config) -> None:
        super().set_hyperparameters(config)
        for graph, _ in self._graphs.values():
            graph.recapture()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of `parts`. The replay buffer is not saved."""
        (_, actor_optimizer), *others = self.parts.items()
        state = actor_optimizer.state_dict() | {name: other.state_dict() for name, other in others}
        state |= self.reward_scale.state_dict()
        return state | {"version": self.version, "replay_credit": self._replay_credit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (_, actor_optimizer), *others = self.parts.items()
        actor_optimizer.load_state_dict(state)
        for name, component in others:
            component.load_state_dict(state[name])
        self.reward_scale.load_state_dict(state)
        self.version, self._replay_credit = state["version"], state["replay_credit"]

    def _train_minibatches(self, minibatch_count: int) -> Arrays:
        """Sample the minibatches at once, to amortize call overhead; return the latest metrics."""
        rows, arrays = self.sample_batch(minibatch_count)
        arrays = arrays._replace(
            weights=arrays.weights / np.float32(self.config.minibatch),
            returns=arrays.returns / np.float32(self.reward_scale.value),
        )
        batch = tree_map(lambda array: to_tensor(array, self.config.device), arrays)
        tensors, tree_spec = tree_flatten(self.compute_targets(batch))
        metrics = []
        for minibatch in zip(*(tensor.chunk(minibatch_count) for tensor in tensors), strict=True):
            metrics.append(self._run_learn_graph(minibatch, tree_spec))
            self.version += 1
        self.record_metrics(rows, metrics)
        return {name: values for minibatch in metrics for name, values in minibatch.items()}

    def _run_learn_graph(self, tensors: tuple[Tensor, ...], tree_spec: TreeSpec) -> Arrays:
        """Call `learn` through a CUDA graph, whose inputs and output must be plain tensors."""
        if (phase := self.version % self.policy_update_interval) not in self._graphs:
            names: list[str] = []

            def learn(*tensors: Tensor) -> Tensor:
                metrics = self.learn(tree_unflatten(tensors, tree_spec))
                names[:] = metrics
                with torch.no_grad():
                    return torch.stack(list(metrics.values()))

            self._graphs[phase] = CudaGraphFunction(learn, torch.device(self.config.device)), names
        graph, names = self._graphs[phase]
        stacked_metrics: Any = graph(*tensors)
        return dict(zip(names, stacked_metrics.unbind(), strict=True))


def require_discrete_action(config: RunConfig, spec: EnvSpec) -> None:
    """Raise `OptionError` unless the action space is a single `Discrete`."""
    leaf, *others = spec.actions.values()
    if others or leaf.kind != "categories" or leaf.size != 1:
        is_continuous = all(leaf.kind == "numbers" for leaf in spec.actions.values())
        algos = "sac, td3 or appo" if is_continuous else "appo"
        raise OptionError(f"--algo {config.algo} needs a single discrete action; use {algos}")
