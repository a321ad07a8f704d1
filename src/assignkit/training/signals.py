"""Defers SIGINT and SIGTERM, so that training can finish its step and save a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Yield a list that receives the numbers of the signals. A second Ctrl-C takes effect at once.

    SIGTERM stays deferred, because a scheduler and a launcher may each send one. Outside the main thread,
    which cannot set handlers, the list stays empty.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous[signal.SIGINT])

    previous = {number: signal.signal(number, record_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def create_stop_exception(number: int) -> BaseException:
    """Return the exception that ends the process after the deferred signal `number`."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
