"""The policy and value network, and the actor that samples from it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncrl.config import ModelConfig
from asyncrl.models.custom import CustomCore
from asyncrl.models.distributions import ActionDistribution
from asyncrl.models.encoders import Encoder
from asyncrl.models.layers import FastModule, ScaledLinear, get_compute_dtype
from asyncrl.models.normalizer import RewardScaler, RunningMeanStd
from asyncrl.models.rnn import CORE_CLASSES, Core
from asyncrl.protocols import Actor
from asyncrl.spec import DONE, FINAL_PREFIX, Arrays, EnvSpec, Field
from asyncrl.utils.imports import is_import_path


class Trunk(FastModule):
    """An encoder and an optional recurrent core, which map steps to `size` features.

    Its methods take `extras`, tensors with `extra_size` columns in total that are appended to the
    encoder's features, and `not_done`, an [N, 1] mask that is 0 on an episode's first step.
    """

    def __init__(self, config: ModelConfig, spec: EnvSpec, extra_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(config, spec.observations)
        input_size = self.encoder.size + extra_size
        self.core = _create_core(config, input_size)
        self.size = config.core_size if self.core else input_size
        self.state_size = self.core.state_size if self.core else 0

    def step(
        self, step: Arrays, extras: list[Tensor], state: Tensor, not_done: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return [N, size] features and the [N, state_size] next state for one step of N envs."""
        features = self._encode(step, extras, not_done)
        return self.core.step(features, state * not_done) if self.core else (features, state)

    def unroll(
        self, steps: Arrays, extras: list[Tensor], states: Tensor, not_done: Tensor, length: int
    ) -> Tensor:
        """Return [T * B, size] features for B sequences of T = `length` time-major steps."""
        features = self._encode(steps, extras, not_done)
        if not self.core:
            return features
        batch_size = len(features) // length
        inputs, not_done = features.view(length, batch_size, -1), not_done.view(length, batch_size)
        return self.core.unroll(inputs, states[:batch_size], not_done).flatten(0, 1)

    def _encode(self, step: Arrays, extras: list[Tensor], not_done: Tensor) -> Tensor:
        features = self.encoder(step)
        if self.core:  # otherwise growing features saturate the gates, and the core stops learning
            features = F.layer_norm(features, features.shape[1:])
        if not extras:
            return features
        return torch.cat([features, (torch.cat(extras, 1) * not_done).to(features.dtype)], 1)


class ActorCritic(FastModule):
    """The policy's trunk, a second trunk if the critic is not shared, and one head for both.

    The state is each trunk's state, followed by the encoded previous action if that is an input.
    Values are returns of the rewards that `scale_rewards` gives, standardized by `returns`.
    """

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.distribution = ActionDistribution(spec)
        self._action_size = self.distribution.size if config.previous_action else 0
        self._uses_reward = config.previous_reward
        self._trunks = _create_trunks(config, spec, self._action_size + config.previous_reward)
        self.trunks = nn.ModuleList(self._trunks)  # registers them; the list is faster to iterate
        self._state_sizes = [*(trunk.state_size for trunk in self._trunks), self._action_size]
        self.state_size = sum(self._state_sizes)
        self._head_sizes = [self.distribution.size, 1]
        self.head = ScaledLinear(self._trunks[0].size, self.distribution.size + 1, gain=1)
        self.head.weight.data[:-1] *= self.distribution.get_initial_gains()[:, None]
        self.returns = RunningMeanStd(1)
        self.reward_scaler = RewardScaler() if config.scale_invariant else None
        self.to(config.device)

    def forward(self, step: Arrays) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return [N, distribution.size] policy outputs, [N] values and the trunks' next states."""
        extras, states, not_done = self._get_recurrent_inputs(step)
        features = []
        for index, trunk in enumerate(self._trunks):
            output, states[index] = trunk.step(step, extras, states[index], not_done)
            features.append(output)
        return *self._apply_head(features), states

    def unroll(self, steps: Arrays, length: int) -> tuple[Tensor, Tensor]:
        """Return policy outputs and values for [T * B] time-major `steps`, with T = `length`."""
        extras, states, not_done = self._get_recurrent_inputs(steps)
        pairs = zip(self._trunks, states, strict=True)
        features = [trunk.unroll(steps, extras, state, not_done, length) for trunk, state in pairs]
        return self._apply_head(features)

    def build_next_state(self, states: list[Tensor], actions: Arrays) -> Tensor:
        """Combine the trunks' `states` and the sampled `actions` into [N, state_size]."""
        if self._action_size:
            states = [*states, self.distribution.encode(actions)]
        return torch.cat(states, 1) if self.state_size and len(states) > 1 else states[0]

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        return self.reward_scaler(rewards) if self.reward_scaler else rewards

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        """Yield each observation normalizer with the name of its field."""
        for trunk in self._trunks:
            yield from trunk.encoder.input_layer.iterate_normalizers()

    def _get_recurrent_inputs(self, step: Arrays) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Return the trunks' `extras` (previous action and reward), their states and `not_done`."""
        state = step["state"]
        if not (self.state_size or self._uses_reward):
            return [], [state] * len(self._trunks), state  # `not_done` is unused
        *states, action = state.split_with_sizes(self._state_sizes, 1)
        extras = [action] if self._action_size else []
        if self._uses_reward:
            extras.append(self.scale_rewards(step["reward"]).clamp(-1, 1).unsqueeze(1))
        return extras, states, (step["done_flags"] & DONE).logical_not().unsqueeze(1).float()

    def _apply_head(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The policy reads the first trunk's features, and the value reads the last trunk's."""
        outputs = [self.head(x.float()).split_with_sizes(self._head_sizes, 1) for x in features]
        return outputs[0][0], outputs[-1][1].view(-1)


class PolicyActor(Actor):
    """Samples from the policy, and records log-probabilities and denormalized values."""

    model: ActorCritic

    def __init__(self, config: ModelConfig, spec: EnvSpec) -> None:
        self.model = ActorCritic(config, spec)
        self.state_size = self.model.state_size
        state = {"state": Field((self.state_size,), "float32")}
        scalars = dict.fromkeys(["log_prob", "value", FINAL_PREFIX + "value"], Field((), "float32"))
        self.fields = spec.step_fields | spec.action_fields | state | scalars

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        model = self.model
        outputs, values, states = model(step)
        actions, log_probs = model.distribution.sample(outputs, step, greedy)
        records = actions | {"log_prob": log_probs, "value": model.returns.denormalize(values)}
        return records, model.build_next_state(states, actions)

    def evaluate_final_observation(self, step: Arrays) -> Arrays:
        _, values, _ = self.model(step)
        return {FINAL_PREFIX + "value": self.model.returns.denormalize(values)}


def remove_critic_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the `weights` of an `ActorCritic` with the same policy and no second trunk."""
    return {name: tensor for name, tensor in weights.items() if not name.startswith("trunks.1.")}


def get_central_critic_encoder(config: ModelConfig) -> str:
    """A custom encoder does not expect the global state, so the critic has a built-in one."""
    return "impala" if is_import_path(config.encoder) else config.encoder


def _create_trunks(config: ModelConfig, spec: EnvSpec, extra_size: int) -> list[Trunk]:
    if config.critic != "central":
        trunk_count = 2 if config.critic == "separate" else 1
        return [Trunk(config, spec, extra_size) for _ in range(trunk_count)]
    policy_trunk = Trunk(config, spec.without_global_state(), extra_size)
    critic_config = replace(config, encoder=get_central_critic_encoder(config))
    return [policy_trunk, Trunk(critic_config, spec, extra_size)]


def _create_core(config: ModelConfig, input_size: int) -> Core | CustomCore | None:
    if config.core == "none":
        return None
    if is_import_path(config.core):
        return CustomCore(config.core, input_size, config.core_size)
    core = CORE_CLASSES[config.core](input_size, config.core_size)
    # The fused CUDA cell needs its gates in the dtype of its state, which is fp32.
    return core.to(get_compute_dtype(config)) if config.device == "cpu" else core
