import signal

import pytest

from runtime.core.interrupts import (
    STOP_SIGNALS,
    SignalInterrupt,
    defer_interrupts,
    handle_stop_signals,
    is_interrupt_pending,
)


@pytest.fixture(autouse=True)
def default_handlers():
    """The test runner may have been started with ignored signals."""
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_deferred_signal_raises_at_the_end_of_the_block(signal_number):
    steps = []
    with pytest.raises(SignalInterrupt) as raised, handle_stop_signals():
        with defer_interrupts():
            steps.append(is_interrupt_pending())
            signal.raise_signal(signal_number)
            steps.append(is_interrupt_pending())
        steps.append("after")
    assert steps == [False, True] and raised.value.signal_number == signal_number
    assert signal.getsignal(signal_number) is signal.default_int_handler


def test_second_signal_does_not_abort_the_cleanup():
    with pytest.raises(SignalInterrupt) as raised, handle_stop_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGHUP)
    assert raised.value.signal_number == signal.SIGTERM


def test_ignored_signal_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with handle_stop_signals():
        assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
