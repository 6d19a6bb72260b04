"""Maps errors and signals to the commands' exit statuses."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from asyncrl.errors import OptionError, RunError
from asyncrl.parallel.signals import STOP_SIGNALS, WARNING_SIGNALS


@contextmanager
def handle_command_errors(interrupt_status: int) -> Iterator[None]:
    """Exit with 2 on `OptionError`, 1 on `RunError`, and `interrupt_status` on a stop signal."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for signal_number in WARNING_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    atexit.register(_skip_final_collection)
    try:
        from asyncrl.parallel.watchdog import may_exit_process  # imports NumPy, which is slow

        with may_exit_process.set(True):
            yield
    except (OptionError, RunError) as error:
        print(f"asyncrl: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError) else 1)
    except KeyboardInterrupt:
        sys.exit(interrupt_status)
    finally:
        for signal_number in STOP_SIGNALS:  # do not interrupt the shutdown
            signal.signal(signal_number, signal.SIG_IGN)


def _skip_final_collection() -> None:
    """Collecting torch's objects takes half a second, but Triton and ale-py report leaks."""
    if not sys.modules.keys() & {"triton", "ale_py"}:
        gc.freeze()
