from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from asyncrl.config import ModelConfig
from asyncrl.learner.batch_statistics import compute_global_moments
from asyncrl.models.encoders import CategoricalEncoder, DigitSplitter, Encoder, ImageEncoder
from asyncrl.parallel.all_reduce import SingleProcessGroup
from asyncrl.spec import Leaf


def create_discrete_leaf(counts, low):
    high = tuple(low + count - 1 for count in counts)
    return Leaf("categories", (len(counts),), "int64", low=(low,) * len(counts), high=high)


def test_categorical_encoder_kernel_matches_dense_outputs_and_gradients():
    leaf = Leaf("categories", (12,), "int64", low=(0, -2, 5) * 4, high=(4, 0, 6) * 4)
    encoder = CategoricalEncoder(ModelConfig(hidden=(9,)), leaf)
    codes = torch.randint(100, (40, 12)) % torch.tensor(leaf.counts) + torch.tensor(leaf.low)
    results = []
    for sums in encoder(codes), encoder.multiply_one_hot(codes):
        results.append([sums, *torch.autograd.grad(sums.square().sum(), encoder.table)])
    assert_close(*results, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("counts", [(10**12,), (65_536, 3, 1), (256,) * 500, (256,) * 4096])
def test_encoder_has_small_table_for_large_category_counts(device, counts):
    leaves = {"obs": create_discrete_leaf(counts, low=-7)}
    encoder = Encoder(ModelConfig(encoder="mlp", hidden=(8,)), leaves).to(device)
    assert sum(weight.numel() for weight in encoder.parameters()) < 8 * 70_000
    extremes = torch.stack([torch.zeros(len(counts)).long(), torch.tensor(counts) - 1]) - 7
    assert not torch.equal(*encoder({"obs": extremes.to(device)}))


@pytest.mark.parametrize("count", [65_536, 65_537, 70_000])
def test_digit_splitter_is_injective_and_within_bounds(count):
    splitter = DigitSplitter(create_discrete_leaf([count], low=5))
    digits = splitter(torch.arange(5, count + 5))
    assert len(digits.unique(dim=0)) == count
    assert tuple(digits.amin(0).tolist()) == splitter.output_leaf.low
    assert tuple(digits.amax(0).tolist()) == splitter.output_leaf.high


@pytest.mark.parametrize("name", ["cnn", "impala", "nature", "resnet"])
@pytest.mark.parametrize("shape", [(72, 96, 3), (84, 84, 4), (45, 51, 1)])
def test_image_encoder_crops_only_unused_pixels(name, shape):
    encoder = ImageEncoder(ModelConfig(encoder=name), Leaf("image", shape, "uint8"))
    images = torch.randint(256, (2, *shape), dtype=torch.uint8)
    expected = encoder.dense(encoder.conv_net(images.float() - 128))
    assert_close(encoder(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["cnn", "impala", "nature", "resnet"])
@pytest.mark.parametrize("shape", [(20, 20, 1), (43, 128, 3), (480, 640, 3), (20, 900, 4)], ids=str)
def test_image_encoder_has_bounded_feature_size_for_any_image_size(device, name, shape):
    config = ModelConfig(encoder=name, hidden=(8,))
    encoder = ImageEncoder(config, Leaf("image", shape, "uint8")).to(device)
    assert 64 <= encoder.dense.weight.shape[1] <= 13_000
    images = torch.randint(256, (2, *shape), dtype=torch.uint8, device=device)
    assert not torch.equal(*encoder(images))


@pytest.mark.parametrize("shape", [(50, 47, 4), (140, 30, 3)])
def test_normalize_pixels_removes_static_background_in_fp32_and_bf16(shape):
    config = ModelConfig(encoder="impala", normalize_pixels=True, hidden=(8,))
    leaf = Leaf("image", shape, "uint8")
    fp32, bf16 = (ImageEncoder(replace(config, precision=p), leaf) for p in ("fp32", "bf16"))
    background = torch.randint(200, (1, *shape), dtype=torch.uint8)
    fp32.normalizer.update(compute_global_moments(SingleProcessGroup(), background.flatten(1)))
    bf16.load_state_dict(fp32.state_dict())
    with_sprite = background.clone()
    with_sprite[0, 10:14, 10:14] += 50
    images = torch.cat([background, with_sprite])
    assert fp32(images)[0].abs().max() < 1e-4 < fp32(images)[1].abs().max()
    assert_close(bf16(images).float(), fp32(images), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_exported_encoder_matches_eager_at_another_batch_size(precision):
    leaves = {
        "image": Leaf("image", (50, 140, 3), "uint8"),
        "codes": Leaf("categories", (2,), "int64", low=(0, 1), high=(4, 10**6)),
    }

    def create_step(batch_size):
        image = torch.randint(256, (batch_size, 50, 140, 3), dtype=torch.uint8)
        return {"image": image, "codes": torch.randint(1, 5, (batch_size, 2))}

    encoder = Encoder(ModelConfig(encoder="cnn", hidden=(2,), precision=precision), leaves)
    shapes = [{name: {0: torch.export.Dim("batch")} for name in leaves}]
    exported = torch.export.export(encoder, (create_step(2),), dynamic_shapes=shapes).module()
    step = create_step(5)
    assert_close(exported(step), encoder(step), atol=0.02, rtol=0)
