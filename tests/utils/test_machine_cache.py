"""The cache of measurements in the user's cache directory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from asyncrl.utils import machine_cache
from asyncrl.utils.machine_cache import get_cache_directory, load_or_compute

pytestmark = pytest.mark.usefixtures("empty_machine_cache")


def test_entry_depends_on_key_and_installation(monkeypatch):
    assert load_or_compute("test", 1, lambda: "") == ""
    assert load_or_compute("test", 1, lambda: "second") == ""
    assert load_or_compute("test", 2, lambda: "third") == "third"
    monkeypatch.setattr(machine_cache, "_get_installation_identity", lambda: ["torch 99"])
    assert load_or_compute("test", 1, lambda: "fourth") == "fourth"


@pytest.mark.parametrize("contents", [b"", b"\xff{", b"[]", b'{"key": "other", "result": "x"}'])
def test_corrupt_entry_is_replaced(contents, empty_machine_cache):
    load_or_compute("test", 1, lambda: "first")
    (path,) = empty_machine_cache.glob("*.json")
    path.write_bytes(contents)
    assert load_or_compute("test", 1, lambda: "second") == "second"
    assert load_or_compute("test", 1, lambda: "third") == "second"


def test_unwritable_directory_disables_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ASYNCRL_CACHE_DIR", "file/cache")
    assert load_or_compute("test", 1, lambda: "first") == "first"
    assert load_or_compute("test", 1, lambda: "second") == "second"


def test_concurrent_caller_receives_first_result():
    has_started, second_has_computed = Event(), Event()

    def compute_first():
        has_started.set()
        second_has_computed.wait(0.2)
        return "first"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load_or_compute, "test", 1, compute_first)
        has_started.wait()
        result = load_or_compute("test", 1, lambda: second_has_computed.set() or "second")
    assert result == "first"


def test_default_directory_follows_xdg_convention(monkeypatch):
    monkeypatch.delenv("ASYNCRL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert get_cache_directory() == Path("/xdg/asyncrl")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_directory() == Path.home() / ".cache/asyncrl"
