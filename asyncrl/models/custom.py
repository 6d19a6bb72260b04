"""Adapters for custom encoders and cores, which are plain torch modules and stay in fp32."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.config import ModelConfig
from asyncrl.errors import OptionError
from asyncrl.models.layers import ScaledLinear, get_compute_dtype
from asyncrl.models.normalizer import RunningMeanStd, create_observation_normalizer
from asyncrl.spec import Arrays, Leaf
from asyncrl.utils.imports import import_class

_EXAMPLE_COUNT = 3


class CustomModule(nn.Module, ABC):
    """Instantiates the class at `import_path` as `module`, with positional `arguments`."""

    def __init__(self, flag: str, import_path: str, **arguments: Any) -> None:
        super().__init__()
        self._option = f"{flag} {import_path}"
        if import_path.startswith("__main__:"):
            raise self.make_error("must name its file: worker processes cannot import __main__")
        self._class = import_class(flag, import_path, nn.Module, "torch.nn.Module")
        signature = f"{self._class.__name__}({', '.join(arguments)})"
        with self.wrap_errors(f"cannot be constructed as {signature}"):
            self.module = self._class(*arguments.values())

    @abstractmethod
    def create_examples(self) -> Arrays:
        """Return a small batch of random inputs."""

    @abstractmethod
    def validate_forward(self, examples: Arrays) -> Tensor:
        """Return the concatenated outputs, or raise `OptionError` on a wrong shape or dtype."""

    def make_error(self, message: str) -> OptionError:
        return OptionError(f"{self._option} {message}")

    @contextmanager
    def wrap_errors(self, message: str) -> Iterator[None]:
        """Convert an exception to an `OptionError` with its location in the user's source file."""
        try:
            yield
        except Exception as error:
            location = ""
            for frame, line_number in traceback.walk_tb(error.__traceback__):
                if frame.f_globals.get("__name__") == self._class.__module__:
                    location = f" at {frame.f_code.co_filename}:{line_number}"
            cause = f"{type(error).__name__}{location}: {error}"
            raise self.make_error(f"{message}: {cause}") from error


class CustomEncoder(CustomModule):
    """The user's module on all observations, followed by the encoder's first linear layer."""

    def __init__(self, config: ModelConfig, leaves: dict[str, Leaf]) -> None:
        observations = {name: _to_channels_first(leaf) for name, leaf in leaves.items()}
        super().__init__("--encoder", config.encoder, observations=observations)
        self._dtype = get_compute_dtype(config)
        self._inputs = {name: _InputAdapter(config, leaf) for name, leaf in leaves.items()}
        self.inputs = nn.ModuleList(self._inputs.values())
        feature_size = self.validate_forward(self.create_examples()).shape[1]
        self.dense = ScaledLinear(feature_size, config.hidden[0]).to(self._dtype)

    def forward(self, step: Arrays) -> Tensor:
        return self.dense(self.module(self._convert_observations(step)).to(self._dtype))

    def iterate_normalizers(self) -> Iterator[tuple[str, RunningMeanStd]]:
        return ((name, x.normalizer) for name, x in self._inputs.items() if x.normalizer)

    def create_examples(self) -> Arrays:
        return {name: adapter.create_examples() for name, adapter in self._inputs.items()}

    def validate_forward(self, examples: Arrays) -> Tensor:
        observations = self._convert_observations(examples)
        row_count, inputs = len(next(iter(observations.values()))), _format_signature(observations)
        with self.wrap_errors(f"fails on {inputs}"):
            features = self.module(observations)
        is_float = isinstance(features, Tensor) and features.dtype == torch.float32
        if not (is_float and features.shape[:-1] == (row_count,) and features.numel()):
            expected, actual = f"float32[{row_count}, features]", _format_signature(features)
            raise self.make_error(f"must return {expected} for {inputs}, not {actual}")
        return features

    def _convert_observations(self, step: Arrays) -> dict[str, Tensor]:
        return {name: adapter(step[name]) for name, adapter in self._inputs.items()}


class CustomCore(CustomModule):
    """Runs the user's cell one step at a time, with the interface of `rnn.Core`."""

    def __init__(self, import_path: str, input_size: int, size: int) -> None:
        super().__init__("--core", import_path, inputs=input_size, size=size)
        self._input_size, self._size = input_size, size
        state_size = getattr(self.module, "state_size", size)  # optional in the user's class
        if type(state_size) is not int or state_size < 1:
            raise self.make_error(f"must have a positive int as state_size, not {state_size!r}")
        self.state_size = state_size
        self.validate_forward(self.create_examples())  # also initializes lazy layers

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.module(inputs.float(), state)

    def unroll(self, inputs: Tensor, state: Tensor, not_done: Tensor) -> Tensor:
        outputs = []
        for features, mask in zip(inputs, not_done.unsqueeze(2), strict=True):
            output, state = self.step(features, state * mask)
            outputs.append(output)
        return torch.stack(outputs)

    def create_examples(self) -> Arrays:
        sizes = {"inputs": self._input_size, "state": self.state_size}
        return {name: torch.rand(_EXAMPLE_COUNT, size) for name, size in sizes.items()}

    def validate_forward(self, examples: Arrays) -> Tensor:
        inputs, state = examples["inputs"].clone(), examples["state"].clone()
        with self.wrap_errors(f"fails on {_format_signature((inputs, state))}"):
            result = self.step(inputs, state)
        expected = _format_signature((torch.empty(len(inputs), self._size), examples["state"]))
        if (actual := _format_signature(result)) != expected:
            raise self.make_error(f"must return its output and state {expected}, not {actual}")
        return torch.cat(result, 1)


class _InputAdapter(nn.Module):
    """Copies a leaf's values to zero-based int64 codes, or to float32 with images in NCHW."""

    def __init__(self, config: ModelConfig, leaf: Leaf) -> None:
        super().__init__()
        self._leaf = leaf
        self._column_count = leaf.shape[-1] if leaf.kind == "image" else leaf.size
        self.normalizer: RunningMeanStd | None = None
        if config.normalize_observations and leaf.dtype in ("float32", "float64"):
            self.normalizer = create_observation_normalizer(config, leaf, self._column_count)
        self.low = nn.Buffer(torch.tensor(leaf.low, dtype=torch.int64), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        leaf = self._leaf
        if leaf.kind == "categories":
            return values.long() - self.low.view(leaf.shape)
        if self.normalizer:
            values = self.normalizer(values.reshape(-1, self._column_count)).view(values.shape)
        if leaf.kind == "image":
            values = values.permute(0, 3, 1, 2)
        values = values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return values.div_(255) if leaf.dtype == "uint8" else values

    def create_examples(self) -> Tensor:
        leaf, shape = self._leaf, (_EXAMPLE_COUNT, *self._leaf.shape)
        if leaf.kind == "categories":
            codes = torch.randint(2**62, (_EXAMPLE_COUNT, leaf.size)) % torch.tensor(leaf.counts)
            return (codes + self.low).view(shape)
        return torch.randint(256, shape) if leaf.dtype == "uint8" else torch.randn(shape)


def _to_channels_first(leaf: Leaf) -> Leaf:
    return replace(leaf, shape=(leaf.shape[2], *leaf.shape[:2])) if leaf.kind == "image" else leaf


def _format_signature(value: Any) -> str:
    """Format the dtypes and shapes in `value`, as in `{'obs': float32[3, 4]}`."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format_signature, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k!r}: {_format_signature(v)}" for k, v in value.items()) + "}"
    return type(value).__name__
