import pytest
import torch

from asyncrl.config import ModelConfig
from asyncrl.models.actor_critic import ActorCritic, PolicyActor
from asyncrl.spec import EnvSpec, Leaf

SPEC = EnvSpec(
    {"obs": Leaf("numbers", (4,), "float32")},
    {"action": Leaf("categories", (1,), "int64", low=(0,), high=(2,))},
)


def create_config(**options):
    return ModelConfig(device="cpu", encoder="mlp", core_size=8, **options)


def create_steps(state_size):
    return {
        "obs": torch.randn(12, 4),
        "state": torch.randn(12, state_size),
        "done_flags": torch.zeros(12, dtype=torch.uint8),
    }


@pytest.mark.parametrize("core", ["lstm", "none"])
@pytest.mark.parametrize(("critic", "shares_weights"), [("shared", True), ("separate", False)])
def test_only_shared_critic_shares_weights_with_policy(core, critic, shares_weights):
    model = ActorCritic(create_config(core=core, critic=critic), SPEC)
    gradient_masks = []
    for output in model.unroll(create_steps(model.state_size), 3):
        gradients = torch.autograd.grad(
            output.sum(), list(model.parameters()), retain_graph=True, materialize_grads=True
        )
        gradient_masks.append(torch.cat([gradient.flatten() != 0 for gradient in gradients]))
    assert (gradient_masks[0] & gradient_masks[1]).any() == shares_weights


def test_forward_hooks_fire_on_encoder_and_head():
    actor, output_shapes = PolicyActor(create_config(hidden=(16,)), SPEC), []
    steps = create_steps(actor.state_size)
    actor.act(steps)  # fills the attribute caches
    for module in actor.model.trunks[0].encoder, actor.model.head:
        module.register_forward_hook(lambda _, args, output: output_shapes.append(output.shape))
    actor.act(steps)
    actor.model.unroll(steps, 3)
    assert output_shapes == [(12, 16), (12, 4)] * 2
