"""Inference on several env groups at once, as in the inference worker of a parallel sampler."""

from dataclasses import replace

import pytest
import torch
from device.training import create_cpu_job

from asyncrl.learner.factory import get_algorithm_class
from asyncrl.sampler.batched_inference import BlockIndices, create_inference
from asyncrl.sampler.layout import Layout
from asyncrl.utils.tensors import allocate_tensors

LAYOUT = Layout(group_count=3, group_size=2, rollout_length=7, slot_count=3)
GROUPS_BY_TIMESTEP = [0, 1], [2], [1, 2], [0], [2, 0], [1], [1, 0], [2]


def record_trajectories(job, device):
    """Return the step buffer and the trajectory buffer after inference on random observations."""
    torch.manual_seed(0)
    config, spec = replace(job.config, device=device), job.spec
    actor = get_algorithm_class(config, spec).make_actor(config, spec)
    steps = allocate_tensors(spec.fields, LAYOUT.env_count, device)
    trajectories = allocate_tensors(actor.fields, LAYOUT.trajectory_row_count, device)
    inference = create_inference(actor, spec, LAYOUT, steps, trajectories, first_env=0)
    for timestep, groups in enumerate(GROUPS_BY_TIMESTEP):
        for name in "obs", "final_obs":
            steps[name].copy_(100 * torch.rand(steps[name].shape))
        blocks = [BlockIndices(g, LAYOUT.get_block_index(g, timestep), g) for g in groups]
        with torch.inference_mode():
            inference.evaluate_final_observations(blocks)
            inference.act(blocks)
    return steps, trajectories


@pytest.mark.parametrize("name", ["impala_encoder_lstm", "population", "c51"])
def test_graphs_of_device_inference_serve_any_groups(emulated_gpu, graph_functions, name):
    job = create_cpu_job(name, envs=LAYOUT.env_count, minibatch=4)
    actual, expected = record_trajectories(job, "cuda"), record_trajectories(job, "cpu")
    assert [len(function._graphs) for function in graph_functions] == [2, 2]
    torch.testing.assert_close(actual, expected, check_device=False)
