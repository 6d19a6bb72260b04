"""The examples run unmodified, and the help and the docs list every option."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from asyncrl.config import Config
from asyncrl.options import format_flag
from asyncrl.train import format_usage

ROOT = Path(__file__).parents[1]
LAST_LINE_PATTERNS = {
    "quick_start.py": r"The agent's episode return is [2-5]\d\d",
    "own_algorithm.py": r"Stopped by the target_return",
    "own_env.py": r"Stopped by the callback",
    "export_policy.py": r"The exported policy's episode return is [1-5]\d\d",
    "own_network.py": r"  Train more|  Use it",
}
EXAMPLES = [
    pytest.param(path, id=path.name, marks=() if path.stem == "own_env" else pytest.mark.slow)
    for path in sorted(ROOT.glob("examples/*.py"))
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_example_runs(path):
    result = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.match(LAST_LINE_PATTERNS[path.name], result.stdout.splitlines()[-1])


def test_help_fits_one_screen_and_docs_explain_every_flag():
    usage, docs = format_usage(), (ROOT / "docs/options.md").read_text()
    assert len(usage.splitlines()) <= 24
    assert max(map(len, usage.splitlines())) <= 80
    for option in fields(Config):
        assert format_flag(option.name) in usage.split()
        assert f"`{format_flag(option.name)}`" in docs


def test_readme_names_compiler_before_first_install_command():
    introduction = (ROOT / "README.md").read_text().partition("pip install")[0]
    assert "C++ compiler" in introduction
