"""Atomic file writes, which a crash or a full disk cannot leave incomplete."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from asyncrl.errors import OptionError, RunError

TEMPORARY_PREFIX = ".partial-"  # of a file that is being written


class WriteError(RunError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"cannot write {path}: {error.strerror or error}")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is complete and synced to disk."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}{path.suffix.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            _sync_to_disk(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        _sync_to_disk(path.parent)
    except OSError as error:
        raise WriteError(path, error) from None


def write_atomically(path: Path, contents: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(contents)


def append_atomically(path: Path, contents: bytes) -> None:
    """Append all of `contents` to `path`, or none of it."""
    try:
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(contents)
        except OSError:
            os.truncate(path, size)
            raise
    except OSError as error:
        raise WriteError(path, error) from None


def validate_output_path(name: str | Path, suffixes: Collection[str]) -> Path:
    """Return the expanded path. Raise `OptionError` if it is unwritable or has another suffix."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    try:
        if path.is_dir():
            raise OptionError(f"cannot write {path}: it is a directory")
        TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
    return path


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
