import faulthandler
import signal
import sys

import pytest

from asyncrl.parallel.signals import SignalHandler


def test_signal_is_deferred_until_check_and_second_one_may_be_forced():
    previous_handler = signal.getsignal(signal.SIGTERM)
    with SignalHandler() as signals:
        signals.check_interrupt()
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signals.check_interrupt()
        with pytest.raises(KeyboardInterrupt), signals.allow_forced_interrupt():
            signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == previous_handler


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_warning_signal_stops_run_but_never_forces_it(number):
    is_forced = True
    with SignalHandler() as signals, pytest.raises(KeyboardInterrupt):
        with signals.allow_forced_interrupt():
            for sent_number in number, number, signal.SIGTERM, number:
                signal.raise_signal(sent_number)
        is_forced = False
        signals.check_interrupt()
    assert not is_forced


def test_caller_handler_of_warning_signal_is_deferred():
    previous_handler = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(9))
    try:
        with SignalHandler() as signals:
            signal.raise_signal(signal.SIGUSR2)
            with pytest.raises(SystemExit, match="9"):
                signals.check_interrupt()
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)


def test_deferred_handler_is_called_at_exit_without_check():
    numbers = []
    previous_handler = signal.signal(signal.SIGUSR2, lambda number, _: numbers.append(number))
    try:
        with SignalHandler():
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert numbers == [signal.SIGUSR2]


def test_native_handler_of_warning_signal_is_kept(tmp_path):
    with (path := tmp_path / "tracebacks.txt").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False)
        try:
            with SignalHandler():
                signal.raise_signal(signal.SIGUSR1)
                assert "test_native_handler" in path.read_text()
        finally:
            faulthandler.unregister(signal.SIGUSR1)


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with SignalHandler():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
