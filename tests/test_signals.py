"""Holding signal handlers back."""

import faulthandler
import signal
import threading

import pytest

from gradwire import signals


@pytest.fixture
def heard():
    heard, numbers = [], (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
    before = [signal.signal(number, lambda number, _: heard.append(number)) for number in numbers]
    yield heard
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def test_handlers_run_in_order_when_the_outermost_hold_ends(heard):
    handler = signal.getsignal(signal.SIGUSR1)
    with signals.Hold():
        with signals.Hold():
            signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR1)
        assert not heard
    assert heard == [signal.SIGUSR2, signal.SIGUSR1]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_handler_that_raises_loses_no_other_signal(heard):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), signals.Hold():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR1)
    assert heard == [signal.SIGUSR1]


@pytest.mark.parametrize("firm", [False, True])
def test_a_wait_delivers_unless_the_hold_is_firm(heard, firm):
    with signals.Hold(firm=firm):
        signal.raise_signal(signal.SIGUSR1)
        signals.deliver()
        assert len(heard) == (not firm)
    assert len(heard) == 1


def test_only_a_second_ctrl_c_gets_through(heard, monkeypatch):
    with signals.Hold(firm=True):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGUSR1)
            assert not heard
        monkeypatch.setattr(signals, "_INSISTENT_SECONDS", 0.0)
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGINT)
        assert heard == [signal.SIGINT]


def test_a_handler_set_meanwhile_stays_and_a_kept_stand_in_passes_on(heard):
    with signals.Hold():
        kept = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN
    signal.signal(signal.SIGUSR1, kept)
    signal.raise_signal(signal.SIGUSR1)
    assert heard == [signal.SIGUSR1]


def test_a_librarys_own_handler_survives(heard, tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with signals.Hold():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert heard == [signal.SIGUSR1]
    assert "test_signals.py" in (tmp_path / "stacks").read_text()


def test_another_threads_hold_holds_nothing(heard):
    thread = threading.Thread(target=signals.Hold().__enter__)
    thread.start()
    thread.join()
    signal.raise_signal(signal.SIGUSR1)
    assert heard == [signal.SIGUSR1]
