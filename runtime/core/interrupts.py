"""Handling of SIGINT, SIGTERM and SIGHUP as one `KeyboardInterrupt`, so that every command cleans up on each."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class SignalInterrupt(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `handle_stop_signals` raises. `signal_number` identifies the signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@dataclass
class _SignalState:
    deferral_depth: int = 0
    pending_signal: int | None = None
    has_signal: bool = False


_state = _SignalState()


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Raise `SignalInterrupt` in the block on SIGINT, SIGTERM or SIGHUP. It has no effect outside the main thread.

    A signal that the process ignores, as under `nohup`, stays ignored. After the first signal only SIGINT raises
    again: shells and service managers send several, which must not abort the cleanup.
    """
    signal_numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {
        signal_number: signal.signal(signal_number, _handle_signal)
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        _state.has_signal = False
        _state.pending_signal = None


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Postpone the `SignalInterrupt` of an enclosing `handle_stop_signals` to the end of the block."""
    _state.deferral_depth += 1
    try:
        yield
    finally:
        _state.deferral_depth -= 1
    if _state.pending_signal is not None and not _state.deferral_depth:
        signal_number = _state.pending_signal
        _state.pending_signal = None
        raise SignalInterrupt(signal_number)


def is_interrupt_pending() -> bool:
    """Return whether `defer_interrupts` is postponing a signal, so that a long loop can end early."""
    return _state.pending_signal is not None


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    if _state.has_signal and signal_number != signal.SIGINT:
        return
    _state.has_signal = True
    if not _state.deferral_depth:
        raise SignalInterrupt(signal_number)
    _state.pending_signal = signal_number
