"""Resolves import paths, `module:name`, to the user's code."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.errors import OptionError, make_unknown_name_error


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def add_working_directory_to_path() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_members(flag: str, import_path: str, predicate: Callable[[Any], bool]) -> dict[str, Any]:
    """Import the module of `import_path`, which may be in the working directory.

    Returns:
        The module's members that satisfy `predicate`, by import path.

    Raises:
        OptionError: If the module does not exist. The message names `flag`.
    """
    module_name = import_path.rpartition(":")[0]
    add_working_directory_to_path()
    try:
        members = vars(importlib.import_module(module_name))
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its imports does not
        message = f"{flag} names the module {module_name!r}, which cannot be found"
        raise OptionError(message) from None
    return {f"{module_name}:{name}": value for name, value in members.items() if predicate(value)}


def import_class[Base](
    flag: str, import_path: str, base: Callable[..., Base], base_name: str
) -> type[Base]:
    """Return the subclass of `base` at `import_path`, or raise `OptionError` naming `flag`."""
    members = import_members(flag, import_path, callable)
    classes = {k: v for k, v in members.items() if isinstance(v, type) and base in v.__mro__}
    if import_path in classes:
        return classes[import_path]
    if import_path in members:
        raise OptionError(f"{flag} {import_path} must be a subclass of {base_name}")
    raise make_unknown_name_error(flag, import_path, classes)
