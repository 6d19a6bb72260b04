"""Shows the warnings that arise before a run has a log file, and keeps them for that file."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from asyncrl.loggers.console import BrokenPipeSafeConsole
from asyncrl.utils.text import escape_control_characters


@contextmanager
def capture_notices() -> Iterator[list[str]]:
    """Print this thread's records of the `asyncrl` logger, and append them to the yielded list.

    No handler receives them. They are printed at once, because a check may take minutes.
    """
    log, thread_id = logging.getLogger("asyncrl"), threading.get_ident()
    notices: list[str] = []

    def capture_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread_id:
            return True
        notices.append(record.getMessage())
        BrokenPipeSafeConsole(highlight=False).out(escape_control_characters(notices[-1]))
        return False

    log.addFilter(capture_record)
    try:
        yield notices
    finally:
        log.removeFilter(capture_record)
