"""Ctrl-C and SIGTERM, held back until a checkpoint can be written."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trueup.stages.engine.runtime.process import is_main_process

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list that signals go into. A second Ctrl-C is not held back."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        # A scheduler and a launcher may each send SIGTERM, so a second one means nothing.
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received and is_main_process():  # unbuffered, since this may interrupt other output
            os.write(2, b"\n  Saving a checkpoint after this step. Ctrl-C again stops without one.\n")
        received.append(number)

    possible = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS if possible}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
