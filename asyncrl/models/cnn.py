"""Convolutional networks and image downsampling. Images are [N, H, W, C]."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# (output channels, kernel size, stride) of unpadded convolutions, each followed by a ReLU.
_CONV_LAYERS = {
    "cnn": [(16, 8, 4), (32, 4, 2)],
    "impala": [(16, 8, 4), (32, 4, 2)],
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
}
_RESNET_CHANNELS = (16, 32, 32)
_SMALL_IMAGE_SIDE = 44  # below it, the full first layer would leave only one or two output pixels
_MAX_IMAGE_SIDE = 128
_MIN_DOWNSAMPLED_SIDE = 64  # takes precedence over the aspect ratio


class Convolution(nn.Module):
    """An NHWC convolution. It applies `input_scale` to the weights, which is cheaper."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        input_scale: float = 1.0,
        relu: bool = False,
    ) -> None:
        super().__init__()
        kernel_shape = (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size
        self.weight = nn.Parameter(torch.empty(out_channels, *kernel_shape, in_channels))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.orthogonal_(self.weight, nn.init.calculate_gain("relu"))
        self._stride, self._padding, self._input_scale = stride, padding, input_scale
        self._relu = relu

    def forward(self, images: Tensor) -> Tensor:
        weight = self.weight if self._input_scale == 1 else self.weight * self._input_scale
        stride_y = stride_x = self._stride
        # Few channels vectorize badly. Viewing each `stride` adjacent pixels as one pixel with more
        # channels gives the same sums without a copy.
        if stride_x > 1 and images.shape[2] % stride_x == 0:
            images, weight = _fold_columns(images, stride_x), _fold_columns(weight, stride_x)
            stride_x = 1
            # cuDNN would copy to pad the channels to a multiple of 8. Folding rows too is cheaper.
            if images.is_cuda and images.shape[3] % 8 and images.shape[1] % stride_y == 0:
                images, weight = _fold_rows(images, stride_y), _fold_rows(weight, stride_y)
                stride_y = 1
        images = _to_nchw(images.to(weight.dtype))
        result = F.conv2d(images, _to_nchw(weight), self.bias, (stride_y, stride_x), self._padding)
        return (result.relu_() if self._relu else result).permute(0, 2, 3, 1)


class ConvNet(NamedTuple):
    layers: nn.Module
    output_size: int


def create_conv_net(name: str, shape: tuple[int, ...], input_scale: float) -> ConvNet:
    """Create the `--encoder` called `name` for images of `shape` (H, W, C).

    `cnn` is `impala` with windows that cover the whole image. It pads the image to a multiple of
    the first stride, and shrinks a later kernel along each axis that it would not tile. That costs
    no more than cropping, unlike padding to another row and column of full windows.
    """
    if name == "resnet":
        return _create_resnet(shape, input_scale)
    *sides, channels = shape
    layer_sizes = _get_layer_sizes(name, sides)
    layers: list[nn.Module] = []
    padding = [-side % layer_sizes[0][2] for side in sides]
    if name == "cnn" and any(padding):
        layers.append(nn.ZeroPad3d((0, 0, 0, padding[1], 0, padding[0])))
        sides = [side + extra for side, extra in zip(sides, padding, strict=True)]
    for filters, kernel, stride in layer_sizes:
        height, width = (kernel - (-side % stride if name == "cnn" else 0) for side in sides)
        layers.append(Convolution(channels, filters, (height, width), stride, 0, input_scale, True))
        sides = [(sides[0] - height) // stride + 1, (sides[1] - width) // stride + 1]
        channels, input_scale = filters, 1
    return ConvNet(nn.Sequential(*layers, nn.Flatten()), prod(sides) * channels)


def get_crop_size(name: str, size: tuple[int, ...]) -> tuple[int, ...]:
    """Return the top left (H, W) of an image of `size` that the `--encoder` called `name` reads."""
    if name in ("cnn", "resnet"):
        return size
    receptive_field = total_stride = 1
    for _, kernel, stride in _get_layer_sizes(name, size):
        receptive_field += (kernel - 1) * total_stride
        total_stride *= stride
    return tuple(side - (side - receptive_field) % total_stride for side in size)


def get_downsampled_size(height: int, width: int) -> tuple[int, ...]:
    scale = min(1, _MAX_IMAGE_SIDE / max(height, width))
    sides = height, width
    return tuple(max(round(side * scale), min(side, _MIN_DOWNSAMPLED_SIDE)) for side in sides)


def downsample(images: Tensor, size: tuple[int, ...], in_uint8: bool) -> Tensor:
    """Resize `images` to `size` (H, W) with antialiasing, so that every pixel contributes.

    Computing `in_uint8` is several times faster, but only torch's CPU kernel supports it.
    """
    resized = _to_nchw(images if in_uint8 else images.float())
    resized = F.interpolate(resized, size, mode="bilinear", antialias=True)
    if images.dtype == torch.uint8 and not in_uint8:
        resized = resized.round_().byte()
    return resized.permute(0, 2, 3, 1).contiguous()


class _MaxPool(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return F.max_pool2d(_to_nchw(images), 3, stride=2, padding=1).permute(0, 2, 3, 1)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Convolution(channels, channels, 3, padding=1, relu=True)
        self.second = Convolution(channels, channels, 3, padding=1)
        # Starting as the identity keeps six blocks from multiplying the activations' variance.
        nn.init.zeros_(self.second.weight)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.first(images.relu()))


def _get_layer_sizes(name: str, size: Sequence[int]) -> list[tuple[int, int, int]]:
    (filters, kernel, stride), *later_layers = _CONV_LAYERS[name]
    divisor = 2 if min(size) < _SMALL_IMAGE_SIDE else 1
    return [(filters, kernel // divisor, stride // divisor), *later_layers]


def _create_resnet(shape: tuple[int, ...], input_scale: float) -> ConvNet:
    height, width, channels = shape
    layers = []
    for filters in _RESNET_CHANNELS:
        convolution = Convolution(channels, filters, 3, padding=1, input_scale=input_scale)
        layers += [convolution, _MaxPool(), _ResidualBlock(filters), _ResidualBlock(filters)]
        height, width, channels, input_scale = -(-height // 2), -(-width // 2), filters, 1
    output_size = height * width * channels
    return ConvNet(nn.Sequential(*layers, nn.ReLU(), nn.Flatten()), output_size)


def _fold_columns(images: Tensor, factor: int) -> Tensor:
    """Reshape to [N, H, W / factor, factor * C]."""
    batch_size, height, width, channels = images.shape
    return images.reshape(batch_size, height, width // factor, factor * channels)


def _fold_rows(images: Tensor, factor: int) -> Tensor:
    """Copy to [N, H / factor, W, factor * C]."""
    as_int32 = images.dtype == torch.int8 and not any(stride % 4 for stride in images.stride()[:3])
    source = images.view(torch.int32) if as_int32 else images  # copies four bytes at a time
    folded = source.unflatten(1, (-1, factor)).transpose(2, 3).contiguous().flatten(3)
    return folded.view(torch.int8) if as_int32 else folded


def _to_nchw(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)
