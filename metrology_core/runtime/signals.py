"""Handles SIGTERM, which a preemptible machine receives before it shuts down."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from metrology_core.errors import StoppedError

_STOPPED_MESSAGE = "Stopped by a signal. Run the same command again; any training resumes."
_RETRY_DELAY_S = 0.05


class _SigtermInterrupt(BaseException):
    """Can be raised at any point, so `except Exception` must not catch it as a failure."""


class _SigtermEvent(threading.Event):
    """An event that is also the signal handler that sets it."""

    def __call__(self, *_: object) -> None:
        self.set()


@contextlib.contextmanager
def _install_handler(handler: Callable[..., object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


@contextlib.contextmanager
def _retry_lost_interrupts() -> Iterator[None]:
    """Repeats a signal whose exception Python discarded, because it arose inside a finaliser."""
    previous_hook = sys.unraisablehook
    signal_numbers = {KeyboardInterrupt: signal.SIGINT, _SigtermInterrupt: signal.SIGTERM}

    def handle_unraisable(unraisable: Any) -> None:
        if signal_number := signal_numbers.get(unraisable.exc_type):
            threading.Timer(_RETRY_DELAY_S, _thread.interrupt_main, [signal_number]).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def _raise_interrupt(*_: object) -> NoReturn:
    raise _SigtermInterrupt


def raise_stopped_error() -> NoReturn:
    """Raises the `StoppedError` that reports a SIGTERM."""
    raise StoppedError(_STOPPED_MESSAGE) from None


@contextlib.contextmanager
def stop_on_sigterm() -> Iterator[None]:
    """Ends the block with `StoppedError` on SIGTERM, so that unwinding closes open files."""
    try:
        with _install_handler(_raise_interrupt), _retry_lost_interrupts():
            yield
    except _SigtermInterrupt:
        raise_stopped_error()


@contextlib.contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM sets without interrupting the block. Nested blocks share it.

    Raises:
        StoppedError: If the event is set when the outermost block ends.
    """
    current_handler = signal.getsignal(signal.SIGTERM)
    if isinstance(current_handler, _SigtermEvent):
        yield current_handler
        return
    sigterm_event = _SigtermEvent()
    with _install_handler(sigterm_event):
        yield sigterm_event
    if sigterm_event.is_set():
        raise_stopped_error()
