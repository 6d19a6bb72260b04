"""The format 1 migration renames the weights of built-in modules, and no others."""

import pytest

from asyncrl.artifacts.migrations import migrate_checkpoint


def migrate_weight_names(names):
    spec = {"observations": {}, "teams": [], "atari": False}
    data = {"spec": spec, "config": {"algo": "appo"}, "learner": {"model": dict.fromkeys(names)}}
    return list(migrate_checkpoint(data, version=1)["learner"]["model"])


@pytest.mark.parametrize("path", ["", "torso.", "critic_encoder.", "0.1.trunks.0.encoder."])
def test_migration_renames_encoder_at_any_path(path):
    expected = {
        "first.parts.0.dense.weight": "input_layer.encoders.0.dense.weight",
        "first.parts.0.stack.1.bias": "input_layer.encoders.0.conv_net.1.bias",
        "later.0.weight": "hidden_layers.0.weight",
    }
    actual = migrate_weight_names([path + name for name in expected])
    assert actual == [path + name for name in expected.values()]


def test_migration_keeps_names_of_custom_modules():
    names = [
        "net.first.weight", "net.later.0.weight", "head.scale.rewards.mean",
        "inputs.parts.0.weight", "core.module.encoder.first.dense.weight",
    ]  # fmt: skip
    assert migrate_weight_names(names) == names
