"""Combines the sources of a session's options: a stored run, a TOML file and the caller."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.artifacts.trust import GUARDED_OPTIONS, require_trusted_options
from asyncrl.config import Config, Options
from asyncrl.envs.callables import remove_bound_kwargs
from asyncrl.envs.factory import get_env_name
from asyncrl.errors import OptionError, RunError
from asyncrl.options import is_equal_in_toml, merge_options, read_options
from asyncrl.runner.resume import get_adjustable_options, merge_resume_options, read_saved_options

_ENV_OPTIONS = {"env", "env_kwargs"}


@dataclass(frozen=True)
class Request:
    """The options that a training session is asked to use, before any default applies.

    Attributes:
        inherited: The options that an earlier run resolved, and that the user did not set.
        adjustable: Those of them that may change to fit the others.
        foreign: The options that only `trust_code` allows. They do not become the user's own.
    """

    options: Options
    trust_code: bool = False
    inherited: set[str] = field(default_factory=set)
    adjustable: set[str] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)

    @classmethod
    def from_arguments(
        cls,
        env: str | Callable[..., Any] | None,
        config_file: str | Path | None,
        options: Options,
        trust_code: bool,
    ) -> Request:
        """`env` and `options` override `config_file`, which may be that of a stored run."""
        kwargs = options.get("env_kwargs", {})
        if names := ", ".join(sorted(kwargs.keys() - remove_bound_kwargs(env, kwargs).keys())):
            raise OptionError(f"both the env's partial and env_kwargs set {names}; remove one")
        request = cls(options | ({} if env is None else {"env": get_env_name(env)}), trust_code)
        if not config_file:
            return request
        base, directory = read_options(config_file), RunDirectory(Path(config_file).parent)
        is_complete = len(base) > len(fields(Config)) / 2
        # A project may have its own config.toml, metrics.jsonl and checkpoints/best.pt.
        is_run = directory.contains_run if is_complete else bool(directory.list_checkpoints())
        is_stored = is_run and Path(config_file).name == directory.config_file.name
        checkpoint = None
        if is_stored:
            with suppress(RunError):  # the options are usable without a valid checkpoint
                checkpoint = directory.load()
        if checkpoint and is_equal_in_toml(base.get("env_kwargs"), checkpoint.config.env_kwargs):
            base["env_kwargs"] = checkpoint.config.env_kwargs  # with its tuples
        unbound_kwargs = remove_bound_kwargs(env, base.get("env_kwargs", {}))
        merged = merge_options(base | {"env_kwargs": unbound_kwargs}, request.options)
        foreign = request._check_trust(base, merged, directory, checkpoint) if is_stored else set()
        is_resolved = is_complete and merged.get("algo") == base.get("algo")
        inherited = base.keys() - request.options.keys() if is_resolved else set()
        return replace(request, options=merged, inherited=inherited, foreign=foreign)

    def resume(self, directory: RunDirectory, checkpoint: Checkpoint) -> Request:
        """Return this request with the saved options of the run in `directory`."""
        saved = read_saved_options(directory.config_file, checkpoint)
        merged = merge_resume_options(saved, self.options, checkpoint)
        unchanged = {k for k, v in vars(checkpoint.config).items() if merged.get(k) == v}
        return replace(
            self,
            options=merged,
            inherited=unchanged - (self.options.keys() - self.inherited),
            adjustable=get_adjustable_options(self.options),
            foreign=self.foreign | self._check_trust(merged, merged, directory, checkpoint),
        )

    def _check_trust(
        self,
        stored: Options,
        merged: Options,
        directory: RunDirectory,
        checkpoint: Checkpoint | None,
    ) -> set[str]:
        """Return the `stored` options in `merged` that need `trust_code`, or raise without it."""
        # A value such as `--encoder auto` is replaced with the stored one, so it is not the user's.
        own_names = {k for k, v in self.options.items() if is_equal_in_toml(v, merged.get(k))}
        names = (stored.keys() & GUARDED_OPTIONS) - own_names - {"env_kwargs"}
        if merged.get("env_kwargs", {}).keys() - self.options.get("env_kwargs", {}).keys():
            names |= _ENV_OPTIONS if merged.get("env") == stored.get("env") else {"env_kwargs"}
        foreign, source_format = set[str](), checkpoint.source_format if checkpoint else None
        for name in sorted(names):
            try:
                require_trusted_options(stored, [name], directory.path, source_format)
            except OptionError:
                if not self.trust_code:
                    raise
                foreign.add(name)
        return foreign | _ENV_OPTIONS if foreign & _ENV_OPTIONS else foreign
