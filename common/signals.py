"""Ctrl-C and SIGTERM. While a run is open they are only noted, and it stops where it can next save."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM)
received = 0  # the number of the signal that asked the run to stop


def note(number: int, _: object) -> None:
    global received
    if received == number == signal.SIGINT:
        sys.exit(128 + number)  # a second Ctrl-C does not wait
    received = number


@contextmanager
def deferred() -> Iterator[None]:
    """If a signal came and nothing inside has acted on it, the process exits at the end."""
    global received
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        yield
        return

    handlers = {number: signal.signal(number, note) for number in STOPPING}
    try:
        yield
        if received:
            sys.exit(128 + received)
    finally:
        received = 0
        for number, handler in handlers.items():
            signal.signal(number, handler)
