import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from asyncrl.models.cnn import Convolution, downsample, get_downsampled_size


@pytest.mark.parametrize("size", [(72, 96), (84, 84), (30, 28), (21, 23)])
@pytest.mark.parametrize(("kernel_size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_convolution_matches_conv2d(device, size, kernel_size, stride):
    layer = Convolution(3, 8, kernel_size, stride, input_scale=0.5).to(device)
    images = torch.randn(2, *size, 3, device=device)
    weight = layer.weight.permute(0, 3, 1, 2)
    expected = F.conv2d(0.5 * images.permute(0, 3, 1, 2), weight, layer.bias, stride)
    assert_close(layer(images), expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [96, 94])
def test_convolution_accepts_cropped_int8_images(device, width):
    layer = Convolution(3, 8, 8, 4, input_scale=1 / 128).to(device)
    images = torch.randint(-128, 128, (2, 72, width, 3), dtype=torch.int8, device=device)
    cropped = images[:, :68, :92]
    assert_close(layer(cropped), layer(cropped.float()))


@pytest.mark.parametrize(
    ("size", "expected"),
    [((84, 84),) * 2, ((72, 96),) * 2, ((480, 640), (96, 128)), ((20, 900), (20, 128))],
)
def test_get_downsampled_size_reduces_only_large_images(size, expected):
    assert get_downsampled_size(*size) == expected


@pytest.mark.parametrize("in_uint8", [True, False])
def test_downsample_preserves_one_pixel_line_at_any_offset(in_uint8):
    images = torch.zeros(5, 480, 640, 1, dtype=torch.uint8)
    images[range(5), range(200, 205)] = 255
    column_sums = downsample(images, (96, 128), in_uint8).sum(1).float()
    assert_close(column_sums, torch.full_like(column_sums, 255 / 5), atol=1, rtol=0)
