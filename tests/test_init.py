"""Introspection of the public API."""

import inspect
import pydoc
import typing
from pkgutil import resolve_name

import pytest

import asyncrl

PUBLIC_NAMES = [
    *(f"asyncrl:{name}" for name in asyncrl.__all__ if not name.endswith("Error")),
    "asyncrl.evaluation.agent:Agent.act",
    "asyncrl.evaluation.agent:AgentGroup.act",
    "asyncrl.results.evaluation:evaluate",
    "asyncrl.results.exporting:export",
    "asyncrl.results.plots:plot",
]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_annotations_resolve_at_run_time(name):
    member = resolve_name(name)
    parameter_names = inspect.signature(member).parameters.keys() - {"self"}
    assert parameter_names <= typing.get_type_hints(member).keys()
    assert inspect.getdoc(member).splitlines()[0] in pydoc.render_doc(member)


def test_dir_lists_lazy_attributes():
    assert {"fit", "load", "Run", "OptionError", "RunError"} <= set(dir(asyncrl))
