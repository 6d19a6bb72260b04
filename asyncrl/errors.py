"""The errors that commands report without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class OptionError(ValueError):
    """The options are invalid. Commands print the message and exit with status 2."""


class RunError(RuntimeError):
    """A run cannot continue. Commands print the message and exit with status 1."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> OptionError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match."""
    valid_names = sorted(valid_names)
    if matches := get_close_matches(name, valid_names, n=1):
        return OptionError(f"unknown {category} {name!r}; did you mean {matches[0]!r}?")
    choices = f"; choose from {', '.join(valid_names)}" if 0 < len(valid_names) <= 12 else ""
    return OptionError(f"unknown {category} {name!r}{choices}")


def require_extra(feature: str, module: str, extra: str) -> None:
    """Raise `OptionError` unless `module`, which the package extra `extra` installs, exists."""
    if not find_spec(module):
        raise OptionError(f'{feature} needs an extra: pip install ".[{extra}]"')
