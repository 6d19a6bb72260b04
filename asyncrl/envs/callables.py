"""Inspects a callable that creates envs, whose name alone may not identify the env."""

import dis
import hashlib
import re
import sys
from annotationlib import Format
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from inspect import isfunction, isroutine, signature
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from asyncrl.utils.masking import mask_secrets

type EnvDescription = dict[str, tuple[str, bool]]
"""For each part of a callable, its text and whether it is fixed, so that it identifies the env."""

_MAX_DEPTH = 3  # of nested callables and containers, which may be cyclic
_STABLE_STRING = re.compile(r"[A-Za-z_ -]*|[\w/.:-]+-v\d+")  # words or an env id; no path or date
_OPERATOR_PREFIXES = "BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "LOAD_COMMON_CONSTANT"


def remove_bound_kwargs(env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` without the parameters that `env` binds, if it is a `functools.partial`."""
    if not isinstance(env, partial):
        return kwargs
    bound_names = set(env.keywords)
    with suppress(TypeError, ValueError):  # compiled callables may have no signature
        parameters = signature(env.func, annotation_format=Format.FORWARDREF)
        bound_names.update(parameters.bind_partial(*env.args).arguments)
    return {name: value for name, value in kwargs.items() if name not in bound_names}


def describe_env_callable(
    env: str | Callable[..., Any] | None, session_values: Collection[Any] = ()
) -> EnvDescription:
    """Describe the code of `env`, and the values that it binds or captures.

    A value is not fixed if the same script may compute another in its next session: mutable state,
    a path, a secret, or one of `session_values`, such as the step limit.
    """
    if not (isinstance(env, partial) or isfunction(env)):
        return {}
    description = {}
    for name, value, is_fixed in _iterate_parts("env", env, True, 0):
        if isinstance(value, CodeType):  # bytecode is comparable only within a Python version
            name += f" code (Python {sys.version_info.major}.{sys.version_info.minor})"
        else:
            is_fixed = is_fixed and _is_stable(value, session_values)
        description[name] = _describe_item(name.rpartition(".")[2], value, 0), is_fixed
    return description


def _iterate_parts(
    name: str, value: Any, is_fixed: bool, depth: int
) -> Iterator[tuple[str, Any, bool]]:
    """Yield `value`, and the arguments, code and variables in it, with whether each is fixed."""
    yield name, value, is_fixed
    if depth >= _MAX_DEPTH:
        return
    if isinstance(value, partial):
        arguments = {"func": value.func} | dict(enumerate(value.args)) | value.keywords
        for key, item in arguments.items():
            yield from _iterate_parts(f"{name}.{key}", item, is_fixed, depth + 1)
    elif isfunction(value) and ("<" in value.__qualname__ or name in ("env", "env.func")):
        is_lambda = value.__name__ == "<lambda>"  # a named function may be edited like any module
        yield name, value.__code__, is_fixed and is_lambda
        for key, item, is_argument in _iterate_variables(value):
            is_item_fixed = is_fixed and (is_lambda or is_argument) and not _assigns(value, key)
            yield from _iterate_parts(f"{name}.{key}", item, is_item_fixed, depth + 1)
            attributes = {} if callable(item) else getattr(item, "__dict__", {})
            for attribute in attributes.keys() & value.__code__.co_names:
                is_flag = is_item_fixed and isinstance(item, Namespace)
                yield f"{name}.{key}.{attribute}", attributes[attribute], is_flag


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, Any, bool]]:
    """Yield the variables that `function` reads, and whether an enclosing call has bound each."""
    code, is_nested = function.__code__, "<locals>" in function.__qualname__
    names = reversed(code.co_varnames[: code.co_argcount])
    bound = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            bound[name] = cell.cell_contents
    bound |= function.__kwdefaults__ or {}
    global_names = {i.argval for i in _iterate_instructions(code) if i.opname == "LOAD_GLOBAL"}
    variables = {k: v for k, v in function.__globals__.items() if k in global_names} | bound
    for name, value in variables.items():
        if not isinstance(value, ModuleType):
            yield name, value, is_nested and name in bound


def _assigns(function: FunctionType, name: str) -> bool:
    instructions = _iterate_instructions(function.__code__)
    return any(i.opname == "STORE_DEREF" and i.argval == name for i in instructions)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        is_nested = isinstance(instruction.argval, CodeType)
        yield from _iterate_instructions(instruction.argval) if is_nested else [instruction]


def _is_stable(value: Any, session_values: Collection[Any]) -> bool:
    match value:
        case str():
            return bool(_STABLE_STRING.fullmatch(value))
        case None | bool() | type() | partial() | FunctionType():
            return True
        case int() | float():
            return value not in session_values
    return isinstance(value, tuple) and all(_is_stable(item, session_values) for item in value)


def _describe_item(name: Any, value: Any, depth: int) -> str:
    """A secret must not reach a checkpoint or a log, and may be renewed."""
    if isinstance(value, str | int):
        (value,) = mask_secrets({name: value}).values()
    if value is None or isinstance(value, int | float | str | PurePath):
        return repr(value)
    match value:
        case CodeType():
            tokens = map(_describe_instruction, _iterate_instructions(value))
            return f"`{' '.join(filter(None, tokens))}`"
        case partial():
            return f"partial({', '.join([*'_' * len(value.args), *sorted(value.keywords)])})"
        case dict() if depth < _MAX_DEPTH:
            items = [
                f"{_describe_item('', key, depth + 1)}: {_describe_item(key, item, depth + 1)}"
                for key, item in value.items()
            ]
            return f"{{{', '.join(sorted(items))}}}"
        case list() | tuple() if depth < _MAX_DEPTH:
            return f"({', '.join(_describe_item(name, item, depth + 1) for item in value)})"
        case _ if isinstance(value, type) or isroutine(value):
            return value.__name__
        case _ if hasattr(value, "tolist"):  # from NumPy or torch
            return f"array#{hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:8]}"
    return type(value).__name__


def _describe_instruction(instruction: dis.Instruction) -> str:
    """Return the constant, name or operator of `instruction`, or an empty string."""
    if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return _describe_item("", instruction.argval, 0)
    if instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR")):
        return str(instruction.argval)
    return instruction.argrepr or "-" if instruction.opname.startswith(_OPERATOR_PREFIXES) else ""
