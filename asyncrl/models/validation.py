"""Validates the model's options against an env before a run starts."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from asyncrl.config import Config, ModelConfig
from asyncrl.errors import OptionError
from asyncrl.models.actor_critic import ActorCritic, get_central_critic_encoder
from asyncrl.models.cnn import get_crop_size, get_downsampled_size
from asyncrl.models.custom import CustomModule
from asyncrl.spec import EnvSpec
from asyncrl.utils.imports import is_import_path

_EVAL_HINT = "or end its __init__ with self.eval()"


def validate_model(config: ModelConfig, spec: EnvSpec) -> None:
    """Raise `OptionError` unless `config` describes a network that can be trained on `spec`."""
    if config.encoder != "mlp" and not is_import_path(config.encoder) and not spec.has_images:
        raise OptionError(f"--encoder {config.encoder} needs images, but no observation is one")
    if not (is_import_path(config.encoder) or is_import_path(config.core)):
        return
    config = replace(config, device="cpu", precision="fp32", critic="shared")
    with torch.random.fork_rng(devices=[]):
        for agent_spec in [team.spec.without_global_state() for team in spec.teams] or [spec]:
            networks = [ActorCritic(config, agent_spec).modules() for _ in range(2)]
            for module, replica in zip(*networks, strict=True):
                if isinstance(module, CustomModule):
                    _validate_custom_module(module, replica)


def describe_cropping(config: ModelConfig, spec: EnvSpec) -> list[str]:
    """Return a message for each image of which a built-in encoder does not read every pixel."""
    name = get_central_critic_encoder(config) if config.critic == "central" else config.encoder
    if name == "mlp" or is_import_path(name):
        return []
    subject = f"--encoder {name}" if name == config.encoder else f"The critic's {name} encoder"
    advice = "; a run without --encoder reads every pixel" if name == config.encoder else ""
    messages = []
    for agent_spec in [team.spec for team in spec.teams] or [spec]:
        images = {k: leaf for k, leaf in agent_spec.observations.items() if leaf.kind == "image"}
        for field_name, leaf in images.items():
            height, width = size = get_downsampled_size(*leaf.shape[:2])
            crop_height, crop_width = crop_size = get_crop_size(name, size)
            if crop_size != size:
                qualifier = "" if size == leaf.shape[:2] else "downsampled "
                messages.append(
                    f"{subject} reads only the top left {crop_height}x{crop_width} of the "
                    f"{height}x{width} {qualifier}pixels of {field_name}{advice}"
                )
    return list(dict.fromkeys(messages))


def require_feedforward(config: Config) -> None:
    """Raise `OptionError` if `config` needs a recurrent state."""
    if config.core != "none" or config.previous_action or config.previous_reward:
        raise OptionError(
            f"--algo {config.algo} has no recurrent state, so it rejects --core, "
            "--previous-action and --previous-reward; use appo or impala"
        )


def _validate_custom_module(module: CustomModule, replica: CustomModule) -> None:
    """Check that the learner can reproduce the actor's outputs, in other batches and processes."""
    examples, make_error = module.create_examples(), module.make_error
    weights, rng_state = deepcopy(module.state_dict()), torch.get_rng_state()
    outputs = module.validate_forward(examples)
    if not outputs.isfinite().all():
        raise make_error("returns NaN or infinite outputs")
    if not torch.equal(rng_state, torch.get_rng_state()):
        raise make_error(f"draws random numbers, as dropout does; remove that, {_EVAL_HINT}")
    for name, tensor in module.state_dict().items():
        if not torch.equal(tensor, weights[name]):
            raise make_error(
                f"modifies {name.removeprefix('module.')} in forward, as batch norm does; "
                f"use LayerNorm or GroupNorm, {_EVAL_HINT}"
            )
    first_row = {name: values[:1] for name, values in examples.items()}
    if not _is_close(module.validate_forward(first_row), outputs[:1]):
        raise make_error("returns outputs that depend on other rows of the batch or earlier calls")
    replica.load_state_dict(weights)
    if not _is_close(replica.validate_forward(examples), outputs):
        raise make_error("depends on tensors outside its state_dict; use register_buffer")
    if outputs.requires_grad:
        with module.wrap_errors("fails in the backward pass"):
            outputs.sum().backward()
    if any(weight.grad is not None and weight.grad.is_sparse for weight in module.parameters()):
        raise make_error("has sparse gradients; remove sparse=True")


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """The summation order depends on the batch size, so the last bits may differ."""
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
