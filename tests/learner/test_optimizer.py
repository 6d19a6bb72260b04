from copy import deepcopy

import torch
from torch import nn
from torch.testing import assert_close

from asyncrl.learner.optimizer import Optimizer
from asyncrl.parallel.all_reduce import SingleProcessGroup


def test_optimizer_equals_torch_adam_with_gradient_clipping(device):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).to(device)
    reference_model = deepcopy(model)
    optimizer = Optimizer(model, SingleProcessGroup(), lr=0.01, max_grad_norm=1.0)
    reference_optimizer = torch.optim.Adam(reference_model.parameters(), lr=0.01, eps=1e-6)
    for scale in [100, 0.01, 1, 30]:
        inputs = torch.randn(9, 5, device=device)
        optimizer.step(scale * model(inputs).square().mean())
        reference_optimizer.zero_grad()
        (scale * reference_model(inputs).square().mean()).backward()
        nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
        reference_optimizer.step()
    assert_close(model.state_dict(), reference_model.state_dict())


def test_master_weights_accumulate_updates_below_bf16_resolution():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    optimizer = Optimizer(model, SingleProcessGroup(), lr=1e-4, max_grad_norm=1.0)
    for _ in range(200):
        optimizer.step(model.weight.sum())
    assert_close(optimizer.state_dict()["model"]["weight"], torch.tensor([[0.98]]))
    assert model.weight.item() == torch.tensor(0.98).bfloat16().item()
