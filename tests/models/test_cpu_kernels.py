import torch

from asyncrl.models.cpu_kernels import convert_to_bf16


def test_convert_to_bf16_crops_and_centers_exactly():
    images = torch.randint(256, (3, 30, 41, 3), dtype=torch.uint8)
    actual = convert_to_bf16(images, 28, 37, normalizer=None)
    assert torch.equal(actual.float(), images[:, :28, :37].float() - 128)
