from pathlib import Path

import pytest

from asyncrl.results.doctor.packages import check_packages


@pytest.fixture
def check_metadata(tmp_path, monkeypatch):
    """Return a function that installs asyncrl with the given headers, beside `library` 2.0."""

    def check(*headers, python=">=3"):
        packages = {"asyncrl": [f"Requires-Python: {python}", *headers], "library": []}
        for name, lines in packages.items():
            (directory := Path(f"{name}-2.0.dist-info")).mkdir()
            (directory / "METADATA").write_text(
                "\n".join([f"Name: {name}", "Version: 2.0", *lines])
            )
        monkeypatch.syspath_prepend(tmp_path)
        return {result.name: (result.status, result.detail) for result in check_packages()}

    return check


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("library>=2", ("passed", "library==2.0")),
        ("library<2", ("failed", "library==2.0 does not satisfy <2")),
        ("missing>=1", ("failed", "missing>=1 is not installed")),
    ],
)
def test_libraries_are_compared_with_requirements(check_metadata, requirement, expected):
    assert check_metadata(f"Requires-Dist: {requirement}")["libraries"] == expected


@pytest.mark.parametrize(
    ("requirements", "expected"),
    [
        (["library>=2"], ("passed", "library==2.0")),
        (["library<2"], ("failed", "library==2.0 does not satisfy <2")),
        (["missing", "library<2"], ("skipped", 'not installed; add it with: pip install ".[x]"')),
    ],
)
def test_extra_fails_only_if_installed(check_metadata, requirements, expected):
    headers = [f"Requires-Dist: {requirement}; extra == 'x'" for requirement in requirements]
    results = check_metadata("Provides-Extra: x", *headers)
    assert (results["extra/x"], results["libraries"][0]) == (expected, "passed")


def test_unsupported_python_fails(check_metadata):
    assert check_metadata(python=">=4")["python"][0] == "failed"
