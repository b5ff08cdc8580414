"""Deferring Ctrl-C and SIGTERM until a checkpoint can be written."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trueup.stages.engine.runtime.process import is_main_process

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect stop signals in the yielded list, for the caller to act on. A second Ctrl-C stops at once."""
    received: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        # A scheduler and a launcher may each send SIGTERM, so a second one of those is not more urgent.
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        if not received and is_main_process():
            # This write is unbuffered, because the handler may have interrupted other output.
            os.write(2, b"\n  Saving a checkpoint after this step. Ctrl-C again stops without one.\n")
        received.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for signal_number in STOP_SIGNALS:
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
