"""Stores measurements of this machine in the user's cache directory, one JSON file each."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock

from asyncrl.utils.files import WriteError, write_atomically

_LIBRARY_PREFIXES = "cuda", "llvmlite", "numba", "numpy", "nvidia", "torch"


def get_cache_directory() -> Path:
    if directory := os.environ.get("ASYNCRL_CACHE_DIR"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "asyncrl").expanduser()


def load_or_compute(category: str, key: object, compute: Callable[[], str]) -> str:
    """Return the cached result of `compute`, or call it. An exception is not cached.

    A corrupt entry is computed again, and without a writable directory so is every entry.
    Concurrent callers wait for the first, so that they agree and do not disturb its measurement.

    Args:
        category: The prefix of the entry's file name.
        key: Its `repr` names the inputs of `compute`, other than the processor, asyncrl's source
            and the versions of Python and the numerical libraries.
    """
    digest = hashlib.sha256(repr([key, _get_installation_identity()]).encode()).hexdigest()
    path = None
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):  # the latter without a home directory or file locks
            path = get_cache_directory() / f"{category}-{digest[:16]}.json"
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if path and (result := _read_entry(path, digest)) is not None:
            return result
        result = compute()
        if path:
            with suppress(WriteError):
                write_atomically(path, json.dumps({"key": digest, "result": result}).encode())
        return result


def _read_entry(path: Path, digest: str) -> str | None:
    with suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"key": key, "result": str(result)} if key == digest:
                return result
    return None


@cache
def _get_installation_identity() -> list[object]:
    source_digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source_digest.update(path.read_bytes())
    versions = {f"{package.name} {package.version}".lower() for package in distributions()}
    libraries = sorted(name for name in versions if name.startswith(_LIBRARY_PREFIXES))
    system = platform.platform(), platform.python_version(), _get_processor_name()
    return [*system, source_digest.hexdigest(), libraries]


def _get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line for line in lines if line.startswith("model name")), "")
