"""The `asyncrl` logger during and after a run."""

import logging
from contextlib import nullcontext
from pathlib import Path
from threading import Thread

import pytest
from helpers import fit_small_run, read_log
from toy_envs import CounterEnv

from asyncrl.loggers.console import log_to_run


@pytest.fixture
def log():
    yield (log := logging.getLogger("asyncrl"))
    log.handlers, log.propagate, log.disabled = [], True, False
    log.setLevel(logging.NOTSET)


def get_settings(log):
    return log.level, log.propagate, log.disabled, list(log.handlers), list(log.filters)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("is_configured", [False, True])
def test_fit_restores_logger_settings(log, is_configured, raises):
    if is_configured:
        log.handlers, log.propagate, log.disabled = [logging.NullHandler()], False, True
        log.setLevel(logging.ERROR)
    settings = get_settings(log)
    with pytest.raises(ZeroDivisionError) if raises else nullcontext():
        fit_small_run(CounterEnv, steps=32, callback=lambda _: raises and 1 / 0)
    assert get_settings(log) == settings
    assert "Training into run" in read_log()


def test_debug_records_and_details_reach_only_log_file(log, capsys, caplog):
    with log_to_run(Path("log.txt")):
        log.debug("debug text")
        log.warning("warning text", extra={"details": "traceback text"})
    assert capsys.readouterr().out == "warning text (details in log.txt)\n"
    assert "debug text" in read_log(".")
    assert "warning text\ntraceback text" in read_log(".")
    assert not caplog.records  # the root logger's handlers would print them again


@pytest.mark.parametrize("uses_thread", [False, True])
def test_overlapping_runs_have_separate_logs(log, uses_thread):
    def run_inner():
        with log_to_run(Path("inner.txt")):
            log.info("inner")

    log.setLevel(logging.ERROR)
    settings = get_settings(log)
    with log_to_run(Path("outer.txt")):
        if uses_thread:
            (thread := Thread(target=run_inner)).start()
            thread.join()
        else:
            run_inner()
        log.info("outer")
    for name in "inner", "outer":
        assert Path(f"{name}.txt").read_text().split()[2:] == [name]  # after the date and time
    assert get_settings(log) == settings
