"""Compares Python and the installed libraries with the package's requirements."""

import platform
from collections.abc import Iterator, Sequence
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from asyncrl.results.doctor.report import CheckResult

_DEVELOPMENT_EXTRAS = ("dev", "studies")


def check_packages() -> Iterator[CheckResult]:
    python_version = platform.python_version()
    try:
        package = metadata.metadata("asyncrl")
    except metadata.PackageNotFoundError:
        yield CheckResult("asyncrl", "skipped", "not installed, so its requirements are unknown")
        yield CheckResult("python", "passed", python_version)
        return
    yield CheckResult("asyncrl", "passed", package["Version"])
    specifier = SpecifierSet(package["Requires-Python"])
    if specifier.contains(python_version.rstrip("+"), prereleases=True):
        yield CheckResult("python", "passed", python_version)
    else:
        yield CheckResult("python", "failed", f"{python_version} does not satisfy {specifier}")

    requirements = list(map(Requirement, package.get_all("Requires-Dist", [])))
    libraries = [r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})]
    yield _check_requirements("libraries", libraries)
    optional = [requirement for requirement in requirements if requirement not in libraries]
    for extra in package.get_all("Provides-Extra", []):
        if extra not in _DEVELOPMENT_EXTRAS:
            selected = [r for r in optional if r.marker and r.marker.evaluate({"extra": extra})]
            if all(map(_get_installed_version, selected)):
                yield _check_requirements(f"extra/{extra}", selected)
            else:
                yield CheckResult(f"extra/{extra}", "skipped", format_missing_extra(extra))


def format_missing_extra(extra: str) -> str:
    return f'not installed; add it with: pip install ".[{extra}]"'


def _check_requirements(name: str, requirements: Sequence[Requirement]) -> CheckResult:
    errors, versions = [], []
    for requirement in requirements:
        library, specifier = requirement.name, requirement.specifier
        if (version := _get_installed_version(requirement)) is None:
            errors.append(f"{library}{specifier} is not installed")
        elif not specifier.contains(version, prereleases=True):
            errors.append(f"{library}=={version} does not satisfy {specifier}")
        else:
            versions.append(f"{library}=={version}")
    detail = "; ".join(filter(None, [*errors, " ".join(versions)]))
    return CheckResult(name, "failed" if errors else "passed", detail)


def _get_installed_version(requirement: Requirement) -> str | None:
    try:
        return metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return None
