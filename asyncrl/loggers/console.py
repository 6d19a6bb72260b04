"""Sends the `asyncrl` logger's records to the terminal and to a run's log file.

INFO and above reach both, and DEBUG only the file. A record's `details` attribute, such as a
traceback, is also written only to the file.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from rich.console import Console

from asyncrl.config import Options
from asyncrl.utils.masking import SecretMasker
from asyncrl.utils.text import escape_control_characters

# Runs in other threads, and runs started by a callback, share the logger.
_active_handler = ContextVar[logging.Handler | None]("active_handler", default=None)


class BrokenPipeSafeConsole(Console):
    """Discards output once it cannot be written, so that the run continues."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except BrokenPipeError:
            raise
        except OSError:  # a closed terminal, or output redirected to a full disk
            self._buffer.clear()


class _RunHandler(logging.Handler):
    def __init__(
        self, console: Console, log_file: Path, masker: SecretMasker, caller_settings: tuple
    ) -> None:
        super().__init__()
        self._masker = masker
        self._console, self._log_file, self.caller_settings = console, log_file, caller_settings
        self.addFilter(lambda _: _active_handler.get() is self)

    def emit(self, record: logging.LogRecord) -> None:
        message = self._masker.mask_text(record.getMessage())
        details = self._masker.mask_text(getattr(record, "details", ""))
        if record.levelno >= logging.INFO:
            suffix = f" (details in {self._log_file})" if details else ""
            style = "yellow" if record.levelno >= logging.WARNING else None
            self._console.out(escape_control_characters(message + suffix), style=style)
        text = escape_control_characters(f"{message}\n{details}".rstrip())
        with suppress(OSError), self._log_file.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")


@contextmanager
def log_to_run(log_file: Path, options: Options | None = None) -> Iterator[Console]:
    """Attach a handler for `log_file` and the terminal, and yield that handler's console.

    It masks the secrets in `options`, because the caller's wandb run uploads the terminal's output.
    """
    console, log = BrokenPipeSafeConsole(highlight=False), logging.getLogger("asyncrl")
    other = _find_run_handler(log)
    settings = other.caller_settings if other else (log.level, log.propagate, log.disabled)
    log.addHandler(handler := _RunHandler(console, log_file, SecretMasker(options), settings))
    log.setLevel(logging.DEBUG)
    log.propagate = log.disabled = False  # the caller's handlers would print every line again
    token = _active_handler.set(handler)
    try:
        yield console
    finally:
        _active_handler.reset(token)
        log.removeHandler(handler)
        if not _find_run_handler(log):
            level, log.propagate, log.disabled = settings
            log.setLevel(level)


def _find_run_handler(log: logging.Logger) -> _RunHandler | None:
    return next((handler for handler in log.handlers if isinstance(handler, _RunHandler)), None)
