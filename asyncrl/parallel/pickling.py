"""Passes arbitrary callables to worker processes."""

import io
import marshal
from annotationlib import Format, get_annotations
from collections.abc import Callable
from inspect import iscode, isfunction
from typing import Any

import cloudpickle
import numpy as np

from asyncrl.errors import OptionError
from asyncrl.parallel.shared_memory import SharedArrays
from asyncrl.spec import Field


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if iscode(value):  # cloudpickle would remove the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isfunction(value):  # cloudpickle evaluates annotations, which may need TYPE_CHECKING
            try:
                get_annotations(value)
            except NameError:
                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)


class PickledCallable:
    """A callable that can be a worker's argument, even if it is a lambda or from a notebook.

    It is stored in shared memory. Writing a large one to the spawn pipe would block indefinitely if
    the worker died before reading it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            _Pickler(file := io.BytesIO()).dump(function)
        except Exception as error:  # custom pickling methods may raise any exception
            raise OptionError(
                f"the env cannot be pickled for other processes ({error}); create such objects "
                "inside the function that creates the env, or use --mode serial"
            ) from None
        pickled = np.frombuffer(file.getvalue(), np.uint8)
        self._memory = SharedArrays({"pickled": Field((), "uint8")}, len(pickled))
        self._memory.arrays["pickled"][:] = pickled
        self._function: Callable[..., Any] | None = None

    def unpickle(self) -> Callable[..., Any]:
        return cloudpickle.loads(self._memory.arrays["pickled"])

    def __call__(self, *arguments: Any) -> Any:
        self._function = self._function or self.unpickle()
        return self._function(*arguments)
