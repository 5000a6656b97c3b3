"""Holding back SIGTERM and Ctrl-C until a run has saved itself."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """A list that gets the first signal. A second Ctrl-C is not held.

    A signal that comes too late for the caller takes effect on leaving.
    """
    received: list[int] = []

    def hold(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        leave(received)


def leave(received: list[int]) -> NoReturn:
    """As the signal would have. Without one, it was another worker that got it."""
    if signal.SIGINT in received:
        raise KeyboardInterrupt
    raise SystemExit(128 + signal.SIGTERM)
