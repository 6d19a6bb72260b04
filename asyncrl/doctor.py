"""The `asyncrl doctor` command."""

import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import tyro

from asyncrl.cli import handle_command_errors
from asyncrl.config import POSITIVE
from asyncrl.errors import OptionError


def check_machine(
    json: bool = False,
    only: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TEXT ...")] = (),
    seconds: float = 2,
    timeout_seconds: float = 180,
) -> None:
    """Check the install, and time a short run of each device, mode, backend and algorithm.

    The report has no host name, user name or home directory. The exit status is 1 if a check fails.

    Args:
        json: Print the report as one JSON object.
        only: Run only the training checks whose names contain one of these, as cuda or algo/sac.
        seconds: Minimum time for which each run is measured, after its warm-up.
        timeout_seconds: Additional time for each check's start-up, compilation and warm-up.
    """
    from asyncrl.results.doctor.checks import run_checks
    from asyncrl.results.doctor.report import print_report

    for flag, value in {"--seconds": seconds, "--timeout-seconds": timeout_seconds}.items():
        if not POSITIVE.contains(value):
            raise OptionError(f"{flag} must be {POSITIVE.description}, not {value:g}")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently if `head` closes the pipe
    if not print_report(run_checks(only, seconds, timeout_seconds), as_json=json):
        sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_command_errors(interrupt_status=1):
        config = [tyro.conf.FlagCreatePairsOff]
        tyro.cli(check_machine, args=arguments, prog="asyncrl doctor", config=config)


if __name__ == "__main__":
    main()
