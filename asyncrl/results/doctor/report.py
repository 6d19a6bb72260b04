"""The result of a check, and the report as text or JSON, without identifying names."""

import getpass
import json
import os
import platform
import re
import sysconfig
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from asyncrl.utils.masking import SecretMasker
from asyncrl.utils.text import escape_control_characters

type Status = Literal["passed", "failed", "skipped"]

_STATUSES: tuple[Status, ...] = ("passed", "failed", "skipped")
_LINE_WIDTH, _NAME_WIDTH = 100, 29
_TAIL_LINE_COUNT = 25


@dataclass(frozen=True)
class CheckResult:
    """One line of the report.

    Attributes:
        detail: What was found or measured, the cause of a failure, or the reason for a skip.
        steps_per_s: The steady-state throughput of a training check that passed.
        command: The command of a training check.
        output: The output of a failed check's subprocess.
    """

    name: str
    status: Status
    detail: str
    steps_per_s: float | None = None
    command: str | None = None
    output: str | None = None


def print_report(results: Iterable[CheckResult], as_json: bool) -> bool:
    """Print one JSON object, or a line as each of `results` arrives. Return True if none failed."""
    completed: list[CheckResult] = []
    try:
        for result in map(_sanitize_result, results):
            completed.append(result)
            if not as_json:
                print(_format_result(result), flush=True)
    finally:  # also after Ctrl-C
        if not as_json:
            print(_format_failures(completed), end="", flush=True)
    counts = {status: sum(result.status == status for result in completed) for status in _STATUSES}
    if as_json:
        print(json.dumps(counts | {"checks": list(map(asdict, completed))}))
    else:
        print("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))
    return not counts["failed"]


def anonymize_text(text: str) -> str:
    """Replace secrets, the library and home directories, and the host and user names in `text`."""
    variables = {name: value for name, value in os.environ.items() if name != "PWD"}  # no password
    text = SecretMasker(variables).mask_text(text)
    host_name = platform.node()
    replacements = {sysconfig.get_path("purelib"): "site-packages"}
    with suppress(RuntimeError):  # a container's user may have no home directory
        replacements |= dict.fromkeys([str(Path.home().resolve()), str(Path.home())], "~")
    replacements |= dict.fromkeys([host_name, host_name.partition(".")[0]], "<host>")
    with suppress(OSError, KeyError):  # and no name
        replacements[getpass.getuser()] = "<user>"
    names = sorted((name for name in replacements if name.strip("/")), key=len, reverse=True)
    pattern = rf"(?<![^\W_])({'|'.join(map(re.escape, names))})(?![^\W_])"
    return re.sub(pattern, lambda match: replacements[match[0]], text)


def _sanitize_result(result: CheckResult) -> CheckResult:
    tail = "\n".join((result.output or "").splitlines()[-_TAIL_LINE_COUNT:])
    detail, tail = (escape_control_characters(anonymize_text(s)) for s in (result.detail, tail))
    return replace(result, detail=detail, output=tail or None)


def _format_result(result: CheckResult) -> str:
    prefix = f"{result.status:9}{result.name:{_NAME_WIDTH}} "
    return _wrap_line(prefix + result.detail, indent=len(prefix))


def _format_failures(results: Sequence[CheckResult]) -> str:
    """Checks with a common cause, such as a broken import, have their output printed once."""
    outputs = Counter(result.output for result in results if result.output)
    lines = []
    for output, count in outputs.items():
        first = next(result for result in results if result.output == output)
        others = f" and {count - 1} more" if count > 1 else ""
        lines += ["", f"--- Output of {first.name}{others}"]
        lines += [f"$ {first.command}"] if first.command else []
        lines += output.splitlines()
    return "".join(f"{_wrap_line(line, indent=4)}\n" for line in lines)


def _wrap_line(line: str, indent: int) -> str:
    return textwrap.fill(line, _LINE_WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
