"""Decides whether a stored run may import the code, or use the files and hosts, that it names.

A run's files cannot prove who wrote them. Instead, training records a digest of each such option's
value in the user's state directory, and a stored value is trusted if its digest is there.
"""

import hashlib
import importlib.util
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.config import Options
from asyncrl.envs.callables import remove_bound_kwargs
from asyncrl.envs.factory import is_importable
from asyncrl.errors import OptionError
from asyncrl.options import convert_to_toml_types
from asyncrl.utils.imports import add_working_directory_to_path, import_members

NETWORK_OPTIONS = ("algo", "encoder", "core")
GUARDED_OPTIONS = (*NETWORK_OPTIONS, "env", "env_kwargs", "ray", "wandb_entity", "run_dir")

_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w./-]*")
_LAST_UNRECORDED_FORMAT = 1  # the release that wrote it kept no record

log = logging.getLogger("asyncrl")


def require_trusted_network(checkpoint: Checkpoint, run_directory: str | Path) -> None:
    options = vars(checkpoint.config)
    require_trusted_options(options, NETWORK_OPTIONS, run_directory, checkpoint.source_format)


def require_trusted_env(checkpoint: Checkpoint, run_directory: str | Path, env: Any = None) -> None:
    """If the caller's `env` replaces the stored one, only the kwargs that it receives matter."""
    options = vars(checkpoint.config)
    if not env:
        names = ["env", "env_kwargs"]
    else:
        names = ["env_kwargs"] if remove_bound_kwargs(env, options["env_kwargs"]) else []
    require_trusted_options(options, names, run_directory, checkpoint.source_format)


def require_trusted_options(
    options: Options, names: Iterable[str], run_directory: str | Path, source_format: int | None
) -> None:
    """Raise `OptionError` unless the stored `options` in `names` are harmless or the user's own.

    Args:
        source_format: That of the run's checkpoint, or None if it has no valid one.
    """
    directory = Path(run_directory).expanduser().resolve()
    allows_local_code = source_format is not None and source_format <= _LAST_UNRECORDED_FORMAT
    for name in names:
        references = list(_iterate_references(name, options.get(name), directory))
        if not references or _is_recorded(_compute_digest(name, options, directory)):
            continue
        for reference in references:
            if not (allows_local_code and _is_local_code(name, reference, directory)):
                value = "a file, URL or import path" if name == "env_kwargs" else repr(reference)
                raise OptionError(
                    f"{run_directory} names {value} in its {name}, and you have not trained with "
                    "that here; if you trust the run, pass --trust-code (trust_code=True)"
                )


def record_trusted_options(options: Options, names: Iterable[str], run_directory: Path) -> None:
    """Record the `options` in `names` as the user's own."""
    directory = run_directory.resolve()
    try:
        for name in names:
            # Whether a path in `env_kwargs` is a reference depends on the working directory.
            has_kwargs = name == "env_kwargs" and options.get(name)
            if has_kwargs or any(_iterate_references(name, options.get(name), directory)):
                (_create_record_directory() / _compute_digest(name, options, directory)).touch()
    except OSError as error:
        log.warning("Opening this run will need --trust-code: cannot record it (%s)", error)


def _iterate_references(name: str, value: Any, run_directory: Path) -> Iterator[str]:
    """Yield each module, file or host that the option `name` refers to with `value`."""
    if name == "env_kwargs":
        yield from (text for text in _iterate_strings(value) if _is_reference(text, run_directory))
    elif name in ("ray", "wandb_entity", "run_dir"):
        if value and not (name == "ray" and value in ("local", "auto")):
            yield str(value)
    elif value is not None and ":" in str(value) and (name != "env" or is_importable(str(value))):
        yield str(value)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield os.fsdecode(value)
    elif isinstance(value, dict | list | tuple | set):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _is_reference(text: str, run_directory: Path) -> bool:
    """Return whether an env could take `text` for code, a URL, or a file that is not the user's."""
    if _IMPORT_PATH.fullmatch(text) or "://" in text or text.startswith("~/"):
        return True
    path = Path(os.path.realpath(text.replace("\0", "")))
    is_shipped = path.is_relative_to(run_directory) and ("/" in text or path.is_file())
    return is_shipped or not path.is_relative_to(Path.cwd())


def _is_local_code(name: str, import_path: str, run_directory: Path) -> bool:
    """Return whether `import_path` is code of the working directory, outside `run_directory`.

    Only such a module is imported, to check that it does not merely import the function.
    """
    module_name = import_path.rpartition(":")[0]
    if name not in (*NETWORK_OPTIONS, "env", "env_kwargs"):
        return False
    if not _is_local_module(module_name, run_directory):
        return False
    member = import_members(f"--{name}", import_path, callable).get(import_path)
    if member is None or name in NETWORK_OPTIONS:  # an env id, or its base class is checked later
        return "." not in import_path.rpartition(":")[2]
    while isinstance(member, partial):
        if member.args and member.func is gymnasium.make:  # no keyword can replace the id
            return True
        member = member.func
    is_env_class = isinstance(member, type) and issubclass(member, gymnasium.Env)
    return is_env_class or _is_local_module(getattr(member, "__module__", ""), run_directory)


def _is_local_module(module_name: str, run_directory: Path) -> bool:
    paths = _find_module_paths(module_name)
    expected = Path.cwd().joinpath(*module_name.split("."))  # not in a virtual environment there
    is_local = bool(paths) and paths[-1].with_suffix("") in (expected, expected / "__init__")
    return is_local and not any(path.is_relative_to(run_directory) for path in paths)


def _find_module_paths(module_name: str) -> list[Path]:
    """Return the files that importing `module_name` would run, without importing any."""
    add_working_directory_to_path()
    top_name, *submodule_names = module_name.split(".")
    try:
        specs = [importlib.util.find_spec(top_name) if top_name.isidentifier() else None]
    except ValueError:  # such as `__main__`, which has no spec
        return []
    for name in submodule_names:
        locations = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(name, list(locations)) if locations else None)
    if None in specs:
        return []
    return [Path(str(spec.origin)).resolve() for spec in specs if spec and spec.has_location]


def _compute_digest(name: str, options: Options, run_directory: Path) -> str:
    """An env is trusted only with its kwargs, and a module in a run directory only for that run."""
    names = ["env", "env_kwargs"] if name.startswith("env") else [name]
    values = [convert_to_toml_types(options.get(key) or None) for key in names]
    module_names = [text.rpartition(":")[0] for text in _iterate_strings(values) if ":" in text]
    paths = [path for module in module_names for path in _find_module_paths(module)]
    shipped_paths = [str(path) for path in paths if path.is_relative_to(run_directory)]
    return hashlib.sha256(ascii([names, values, shipped_paths]).encode()).hexdigest()


def _is_recorded(digest: str) -> bool:
    with suppress(OSError):
        return (_create_record_directory() / digest).exists()
    return False


def _create_record_directory() -> Path:
    """Return the directory of the digests: a private temporary one if the home is read-only."""
    with suppress(OSError, RuntimeError):  # the latter without a home directory
        state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        (directory := state_home / "asyncrl/trusted").mkdir(parents=True, exist_ok=True)
        return directory
    directory = Path(tempfile.gettempdir(), f"asyncrl-trusted-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{directory} is not private")
    return directory
