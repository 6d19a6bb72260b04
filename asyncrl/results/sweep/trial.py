"""One run of a sweep, and its files."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.config import Options
from asyncrl.errors import OptionError, RunError
from asyncrl.options import read_options
from asyncrl.results.experiments import flatten_options
from asyncrl.runner.stop_conditions import DEFAULT_SECONDS, STOP_CONDITIONS
from asyncrl.utils.files import write_atomically
from asyncrl.utils.masking import SecretMasker


class Trial:
    """A run with `options`, of which `swept_options` are its masked values of the axes."""

    def __init__(
        self, name: str, swept_options: Options, options: Options, sweep_directory: Path
    ) -> None:
        self.name, self.swept_options, self.options = name, swept_options, options
        self.directory = sweep_directory / name
        self.log_file = sweep_directory / "logs" / f"{name}.log"
        self._options_file = self.log_file.with_suffix(".toml")
        self._run = RunDirectory(self.directory)

    @property
    def is_finished(self) -> bool:
        return self.read_summary().get("stopped_by") in STOP_CONDITIONS

    def read_summary(self) -> dict[str, Any]:
        """Return the contents of summary.json, or an empty dict if it is missing or corrupt."""
        with suppress(OSError, ValueError):
            if isinstance(summary := json.loads(self._run.summary_file.read_bytes()), dict):
                return summary
        return {}

    def read_saved_steps(self) -> int:
        """Return the step count of the run's latest checkpoint, or 0 if it has none."""
        with suppress(OptionError, RunError):
            return self._run.load().steps
        return 0

    def read_error_message(self, exit_status: int) -> str | None:
        """Return why the `train` command that exited with `exit_status` failed, or None."""
        if exit_status < 0:
            return f"killed by signal {-exit_status}"
        if exit_status > 0:
            output = SecretMasker(self.options).mask_text(self.log_file.read_text(errors="replace"))
            return output.strip().rpartition("\n")[2] or f"exit status {exit_status}"
        return None if self.is_finished else "exited before it met a stop condition"

    def validate_resume(self) -> None:
        """Raise `OptionError` if the run was started with other options, except stop conditions.

        Otherwise the report would attribute the existing run's results to the new options.
        """
        if self._run.contains_run and not self._options_file.exists():
            raise OptionError(
                f"{self.directory} is not from a sweep ({self._options_file} is missing); "
                "choose another --out"
            )
        if changed := [name for name in self._get_changed_options() if name not in STOP_CONDITIONS]:
            raise OptionError(
                f"{self.directory} was started with a different {changed[0]}; "
                "revert it, or choose another --out"
            )

    def write_options(self) -> None:
        """Write the file for `--config`. If a stop condition changed, mark the run unfinished."""
        if self._get_changed_options():
            self._run.summary_file.unlink(missing_ok=True)
        write_atomically(self._options_file, tomli_w.dumps(self.options).encode())

    def build_command(self) -> list[str]:
        """Return the command that starts or resumes the run."""
        flags = ["--config", str(self._options_file), "--run-dir", str(self.directory)]
        has_stop_condition = any(name in self.options for name in STOP_CONDITIONS)
        seconds = self.options.get("seconds") if has_stop_condition else DEFAULT_SECONDS
        if seconds is not None:  # --seconds limits one session, so pass the remaining time
            with suppress(OptionError, RunError):  # the run is new, or `train` reports the error
                remaining_seconds = seconds - self._run.load().seconds
                flags += ["--seconds", str(max(remaining_seconds, 1e-6))]
        return [sys.executable, "-m", "asyncrl.train", *flags]

    def _get_changed_options(self) -> list[str]:
        if not (self._run.contains_run and self._options_file.exists()):
            return []
        old, new = flatten_options(read_options(self._options_file)), flatten_options(self.options)
        return [name for name in old | new if old.get(name) != new.get(name)]
