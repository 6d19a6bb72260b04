"""Formats values for terminals, logs and tables."""

import json
import re
from datetime import timedelta
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret, except tabs and newlines."""
    return _CONTROL_CHARACTERS.sub(lambda match: _escape(match[0]), text)


def format_value(value: Any) -> str:
    """Format an option's value approximately as TOML, on one line of printable characters."""
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3f}"


def _escape(char: str) -> str:
    return ascii(char)[1:-1]


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
