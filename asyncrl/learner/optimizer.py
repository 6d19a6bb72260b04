"""Adam on a flat fp32 copy of a model's weights, target networks, and learning rate schedules."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.config import OptimizerConfig
from asyncrl.models.normalizer import RunningMeanStd
from asyncrl.protocols import ProcessGroup
from asyncrl.utils.torch_private import foreach_copy, fused_adam

_BETAS = (0.9, 0.999)
_EPSILON = 1e-6
_MIN_HALVING_FACTOR = 0.1
_KL_FACTOR_STEP, _MIN_KL_FACTOR, _MAX_KL_FACTOR = 1.5, 0.01, 10.0


class FlatWeights:
    """A model's trainable parameters as one fp32 `vector` of master weights.

    fp32 parameters become views of the vector, and bf16 parameters are rounded copies of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._names, self.parameters = list(trainable), list(trainable.values())
        self.vector = torch.cat([p.detach().flatten().float() for p in self.parameters])
        self._rounded_copies: list[Tensor] = []
        self._masters: list[Tensor] = []
        for parameter, master in zip(self.parameters, self.unflatten(self.vector), strict=True):
            if parameter.dtype == master.dtype:
                parameter.data = master
            else:
                self._rounded_copies.append(parameter.data)
                self._masters.append(master)

    def refresh_model(self) -> None:
        """Update the bf16 parameters. Call it after changing `vector`."""
        if self._rounded_copies:
            foreach_copy(self._rounded_copies, self._masters)

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` with the parameters' shapes."""
        slices = vector.split([parameter.numel() for parameter in self.parameters])
        return [flat.view(p.shape) for flat, p in zip(slices, self.parameters, strict=True)]

    def state_dict(self) -> dict[str, Tensor]:
        masters = dict(zip(self._names, self.unflatten(self.vector), strict=True))
        return {k: v.to("cpu", copy=True) for k, v in (self._model.state_dict() | masters).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._model.load_state_dict(state)
        self.vector.copy_(torch.cat([state[name].flatten() for name in self._names]))


class Optimizer:
    """Adam with gradient clipping, on `FlatWeights`.

    The all-reduce, the clipping and the update are one operation each, and none synchronizes with
    the device. All ranks must load the same state before the first step.
    """

    def __init__(
        self, model: nn.Module, peers: ProcessGroup, lr: float, max_grad_norm: float
    ) -> None:
        self.weights, self._peers, self._max_grad_norm = FlatWeights(model), peers, max_grad_norm
        vector = self.weights.vector
        self._gradient = torch.zeros_like(vector)
        self._gradient_views = self.weights.unflatten(self._gradient)
        self._moments, self._steps = vector.new_zeros(2, len(vector)), vector.new_zeros(())
        self._adam_tensors = [vector], [self._gradient], [self._moments[0]], [self._moments[1]]
        self.lr = vector.new_tensor(lr)

    def step(self, loss: Tensor) -> None:
        """Take a gradient step on the sum of all ranks' scalar `loss`, with one all-reduce."""
        gradients = torch.autograd.grad(loss, self.weights.parameters, materialize_grads=True)
        foreach_copy(self._gradient_views, gradients)
        gradient = self._peers.sum(self._gradient)
        clip_divisor = gradient.dot(gradient).sqrt_().div_(self._max_grad_norm).clamp_(min=1)
        self._steps += 1
        fused_adam(
            *self._adam_tensors, [], [self._steps], lr=self.lr, beta1=_BETAS[0], beta2=_BETAS[1],
            weight_decay=0.0, eps=_EPSILON, amsgrad=False, maximize=False, grad_scale=clip_divisor,
        )  # fmt: skip
        self.weights.refresh_model()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.weights.state_dict(),
            "adam_moments": self._moments.to("cpu", copy=True),
            "adam_steps": int(self._steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights.load_state_dict(state["model"])
        self._moments.copy_(state["adam_moments"])
        self._steps.fill_(state["adam_steps"])


class TargetNetwork[Model: nn.Module]:
    """A lagging copy of the online network `model`, with which it shares the normalizers."""

    def __init__(self, model: Model, online_weights: FlatWeights) -> None:
        normalizers = {id(m): m for m in model.modules() if isinstance(m, RunningMeanStd)}
        self.model = deepcopy(model, memo=normalizers)
        self._weights, self._online_weights = FlatWeights(self.model), online_weights

    def soft_update(self, tau: float) -> None:
        """Set the weights to (1 - tau) * target + tau * online."""
        self._weights.vector.lerp_(self._online_weights.vector, tau)
        self._weights.refresh_model()

    def state_dict(self) -> Tensor:
        return self._weights.vector.to("cpu", copy=True)

    def load_state_dict(self, vector: Tensor) -> None:
        """Load the online network first, because frozen parameters are copied from it."""
        self._weights.load_state_dict(self._online_weights.state_dict())
        self._weights.vector.copy_(vector)
        self._weights.refresh_model()


def compute_lr(config: OptimizerConfig, steps: int, kl_factor: float = 1.0) -> float:
    """Return the learning rate after `steps` env steps. Only the kl schedule uses `kl_factor`."""
    if config.lr_schedule == "linear" and config.steps:
        return config.lr * max(0.0, 1 - steps / config.steps)
    if config.lr_schedule == "halving":
        return config.lr * max(_MIN_HALVING_FACTOR, 0.5 ** (steps / config.halving_steps))
    return config.lr * (kl_factor if config.lr_schedule == "kl" else 1)


def adapt_kl_factor(config: OptimizerConfig, kl_factor: float, kl: float) -> float:
    """Return the next `kl_factor`, after a batch that changed the policy by the divergence `kl`."""
    if config.lr_schedule == "kl" and kl > 2 * config.kl_target:
        return max(kl_factor / _KL_FACTOR_STEP, _MIN_KL_FACTOR)
    if config.lr_schedule == "kl" and kl < config.kl_target / 2:
        return min(kl_factor * _KL_FACTOR_STEP, _MAX_KL_FACTOR)
    return kl_factor
