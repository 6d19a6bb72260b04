"""A fast reinforcement-learning trainer for one machine."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.errors import OptionError, RunError
    from asyncrl.evaluation.agent import load
    from asyncrl.loggers.summary import Run
    from asyncrl.runner.api import fit

__all__ = ["OptionError", "Run", "RunError", "fit", "load"]

_MODULES = {
    "fit": "runner.api",
    "load": "evaluation.agent",
    "Run": "loggers.summary",
    "OptionError": "errors",
    "RunError": "errors",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands and workers load only what they need."""
    if name not in _MODULES:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"asyncrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "-m" not in sys.argv[:1] or "gymnasium" in sys.modules:
    # A command installs its signal handlers first, and registers the ids when it resolves an env.
    importlib.import_module("asyncrl.envs.registration")
