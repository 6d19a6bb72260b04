"""Encodes observations as one feature vector.

Each leaf has an encoder for its kind, which maps [N, *leaf.shape] to [N, hidden[0]]. The sum of
their outputs is the first hidden layer's pre-activation.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.config import ModelConfig
from asyncrl.models.cnn import create_conv_net, downsample, get_crop_size, get_downsampled_size
from asyncrl.models.custom import CustomEncoder
from asyncrl.models.layers import FastModule, InputLinear, OneHot, ScaledLinear, get_compute_dtype
from asyncrl.models.normalizer import RunningMeanStd, create_observation_normalizer
from asyncrl.spec import Arrays, Leaf
from asyncrl.utils.imports import is_import_path

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}

_MAX_ONE_HOT_SIZE = 16_384  # a leaf with more categories is split into digits
_DIGIT_BASES = (256, 16, 4)
_CPU_IMAGE_BATCH_SIZE = 256  # its activations still fit in the CPU cache
_MID_GRAY = 128
# `min_std` keeps a nearly constant pixel from amplifying faint noise, or a new digit in the score.
_UINT8_OPTIONS = {"mean": _MID_GRAY, "std": _MID_GRAY, "min_std": 8, "clip": 4}


class Encoder(FastModule):
    """The input layer for all `leaves` except masks, followed by the remaining hidden layers."""

    def __init__(self, config: ModelConfig, leaves: dict[str, Leaf]) -> None:
        super().__init__()
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.kind != "mask"}
        cls = CustomEncoder if is_import_path(config.encoder) else MultiInputEncoder
        self.input_layer: CustomEncoder | MultiInputEncoder = cls(config, leaves)
        dtype = get_compute_dtype(config)
        self._hidden_layers = [ScaledLinear(*sizes).to(dtype) for sizes in pairwise(config.hidden)]
        self.hidden_layers = nn.ModuleList(self._hidden_layers)
        self._activation = ACTIVATIONS[config.activation]
        self.size = config.hidden[-1]

    def forward(self, step: Arrays, embedding: Tensor | None = None) -> Tensor:
        """Return [N, size] features. `embedding`, [N, hidden[0]], is added to the input layer's."""
        features = self.input_layer(step)
        features = self._activation(features if embedding is None else features + embedding)
        for layer in self._hidden_layers:
            features = self._activation(layer(features))
        return features


class MultiInputEncoder(FastModule):
    """The built-in input layer: the sum of one encoder per leaf."""

    def __init__(self, config: ModelConfig, leaves: dict[str, Leaf]) -> None:
        super().__init__()
        self._encoders = {name: _create_leaf_encoder(config, leaf) for name, leaf in leaves.items()}
        self.encoders = nn.ModuleList(self._encoders.values())

    def forward(self, step: Arrays) -> Tensor:
        first, *others = [encoder(step[name]) for name, encoder in self._encoders.items()]
        return sum(others, first)

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        """Yield each observation normalizer with the name of its field."""
        return ((name, x.normalizer) for name, x in self._encoders.items() if x.normalizer)


class VectorEncoder(FastModule):
    def __init__(self, config: ModelConfig, leaf: Leaf) -> None:
        super().__init__()
        self._size = leaf.size
        self.normalizer: RunningMeanStd | None = None
        if config.normalize_observations:
            self.normalizer = create_observation_normalizer(config, leaf, leaf.size)
        self.dense = InputLinear(leaf.size, config.hidden[0], get_compute_dtype(config))

    def forward(self, values: Tensor) -> Tensor:
        values, normalizer = values.reshape(-1, self._size), self.normalizer
        return self.dense(normalizer(values) if normalizer else values.float())


class CategoricalEncoder(FastModule):
    """A linear layer on one-hot codes, in which each element's first category contributes 0."""

    def __init__(self, config: ModelConfig, leaf: Leaf) -> None:
        super().__init__()
        self._dtype, self.normalizer = get_compute_dtype(config), None
        self.digits = DigitSplitter(leaf) if sum(leaf.counts) > _MAX_ONE_HOT_SIZE else None
        leaf = self.digits.output_leaf if self.digits else leaf
        self.one_hot = OneHot(leaf.counts, leaf.low)
        self._low, self._starts = np.array(leaf.low, np.int64), np.array(self.one_hot.starts)
        self.row_mask = nn.Buffer(torch.ones(self.one_hot.size, 1), persistent=False)
        self.row_mask[self.one_hot.starts] = 0
        self.table = nn.Parameter(torch.randn(self.one_hot.size, config.hidden[0]) / leaf.size**0.5)
        self.bias = nn.Parameter(torch.zeros(config.hidden[0]))

    def forward(self, codes: Tensor) -> Tensor:
        if digits := self.digits:
            codes = digits(codes)
        if _can_use_cpu_fast_path(codes):
            from asyncrl.models.cpu_kernels import sum_embeddings  # Numba is slow to import

            flat_codes = codes.numpy().reshape(len(codes), -1)
            sums = sum_embeddings(self.table, flat_codes, self._low, self._starts)
        else:
            sums = self.multiply_one_hot(codes)
        return (sums + self.bias).to(self._dtype)

    def multiply_one_hot(self, codes: Tensor) -> Tensor:
        """Compute `sum_embeddings` of `codes` as a dense matrix product."""
        return self.one_hot(codes, self._dtype) @ (self.table * self.row_mask).to(self._dtype)


class DigitSplitter(FastModule):
    """Splits the codes of `leaf` into digits, in the largest base that fits `_MAX_ONE_HOT_SIZE`."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        for base in _DIGIT_BASES:
            indices, divisors, counts = zip(*_iterate_digits(leaf.counts, base), strict=True)
            if sum(counts) <= _MAX_ONE_HOT_SIZE:
                break
        self._base, self._input_size = base, leaf.size
        low, high = (0,) * len(counts), tuple(count - 1 for count in counts)
        self.output_leaf = Leaf("categories", (len(counts),), "int64", low=low, high=high)
        self.low = nn.Buffer(torch.tensor(leaf.low, dtype=torch.int64), persistent=False)
        self.element_indices = nn.Buffer(torch.tensor(indices), persistent=False)
        self.divisors = nn.Buffer(torch.tensor(divisors), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Map [N, *leaf.shape] `codes` to [N, output_leaf.size] digits."""
        values = codes.reshape(-1, self._input_size).long() - self.low
        return values.index_select(1, self.element_indices) // self.divisors % self._base


class ImageEncoder(FastModule):
    """A convolutional network and a linear layer, on images that are downsampled if large.

    uint8 images are mapped to [-1, 1), and other images are standardized per channel. With
    `normalize_pixels` or `leaf.may_be_table`, they are standardized per pixel instead.
    """

    def __init__(self, config: ModelConfig, leaf: Leaf) -> None:
        super().__init__()
        self._is_uint8, self._dtype = leaf.dtype == "uint8", get_compute_dtype(config)
        is_standardized_table = leaf.may_be_table and config.normalize_observations
        self._per_pixel = config.normalize_pixels or is_standardized_table
        self.normalizer: RunningMeanStd | None = None
        if self._is_uint8 and self._per_pixel:
            self.normalizer = RunningMeanStd(leaf.size, **_UINT8_OPTIONS)
        elif self._per_pixel or (config.normalize_observations and not self._is_uint8):
            column_count = leaf.size if self._per_pixel else leaf.shape[-1]
            self.normalizer = create_observation_normalizer(config, leaf, column_count)
        self._size = get_downsampled_size(*leaf.shape[:2])
        input_scale = 1 / _MID_GRAY if self._is_uint8 and not self._per_pixel else 1
        conv_net = create_conv_net(config.encoder, (*self._size, leaf.shape[2]), input_scale)
        self._crop_height, self._crop_width = get_crop_size(config.encoder, self._size)
        self.conv_net = conv_net.layers.to(self._dtype)
        self.dense = ScaledLinear(conv_net.output_size, config.hidden[0]).to(self._dtype)

    def forward(self, images: Tensor) -> Tensor:
        if _can_use_cpu_fast_path(images) and len(images) > _CPU_IMAGE_BATCH_SIZE:
            batches = images.split(_CPU_IMAGE_BATCH_SIZE)
            return self.dense(torch.cat([self.conv_net(self._preprocess(x)) for x in batches]))
        return self.dense(self.conv_net(self._preprocess(images)))

    def _preprocess(self, images: Tensor) -> Tensor:
        """Downsample, normalize and crop `images`. Per-pixel statistics are at full resolution."""
        is_cpu_uint8 = self._is_uint8 and _can_use_cpu_fast_path(images)
        needs_resize = images.shape[1:3] != self._size
        if needs_resize and not self._per_pixel:
            images, needs_resize = downsample(images, self._size, in_uint8=is_cpu_uint8), False
        if is_cpu_uint8 and self._dtype == torch.bfloat16 and not needs_resize:
            from asyncrl.models.cpu_kernels import convert_to_bf16  # Numba is slow to import

            return convert_to_bf16(images, self._crop_height, self._crop_width, self.normalizer)
        if self.normalizer and self._per_pixel:
            images = self.normalizer(images.flatten(1)).view(-1, *images.shape[1:])
            images = downsample(images, self._size, in_uint8=False) if needs_resize else images
        elif self.normalizer:
            images = self.normalizer(images)
        elif self._is_uint8 and torch.compiler.is_exporting():  # ONNX cannot reinterpret bytes
            images = images.float() - _MID_GRAY
        elif self._is_uint8:  # centering bytes is much cheaper than centering floats
            images = (images ^ _MID_GRAY).view(torch.int8)
        return images[:, : self._crop_height, : self._crop_width]


def _create_leaf_encoder(config: ModelConfig, leaf: Leaf) -> FastModule:
    if leaf.kind == "categories":
        return CategoricalEncoder(config, leaf)
    is_convolutional = leaf.kind == "image" and config.encoder != "mlp"
    return ImageEncoder(config, leaf) if is_convolutional else VectorEncoder(config, leaf)


def _can_use_cpu_fast_path(inputs: Tensor) -> bool:
    """An exported graph can contain neither a Numba kernel nor a branch on the batch size."""
    return inputs.is_cpu and not torch.compiler.is_exporting()


def _iterate_digits(counts: list[int], base: int) -> Iterator[tuple[int, int, int]]:
    """Yield each digit's element index, its divisor (a power of `base`) and its category count."""
    for element_index, count in enumerate(counts):
        divisor = 1
        while count > divisor * base:
            yield element_index, divisor, base
            divisor *= base
        yield element_index, divisor, -(-count // divisor)
