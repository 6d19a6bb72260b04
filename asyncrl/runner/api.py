"""`asyncrl.fit`. It imports no torch until its signal handlers are installed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.errors import OptionError
from asyncrl.options import validate_options
from asyncrl.parallel.signals import SignalHandler


def fit(
    env: str | Callable[..., Any] | None = None,
    *,
    config: str | Path | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    trust_code: bool = False,
    **options: Any,
) -> asyncrl.Run:
    """Train an agent, or resume the run in `run_dir`.

    Args:
        env: A name, as for `--env`, or a callable that returns a Gymnasium or PettingZoo env.
        config: A TOML file of options, which `options` override.
        callback: Receives each metrics record, and stops the run by returning True.
        trust_code: Import and call the code that a stored run names, whoever trained it.
        **options: The flags of `python -m asyncrl.train`, with underscores.

    Raises:
        OptionError: If the options are invalid.
        RunError: If the run fails.
        KeyboardInterrupt: After Ctrl-C, once a checkpoint is saved.
    """
    if callback is not None and not callable(callback):
        raise OptionError(f"callback must be a function of a metrics record, not {callback!r}")
    options = validate_options(options)
    with SignalHandler() as signals:
        # An interrupt would break torch's import.
        from asyncrl.runner.request import Request
        from asyncrl.runner.runner import Runner
        from asyncrl.runner.session import open_session

        request = Request.from_arguments(env, config, options, trust_code)
        with open_session(env, request, signals) as session:
            run = Runner(session, signals, callback).run()
        signals.check_interrupt()
    return run
