"""Holding back SIGTERM and Ctrl-C until a run has saved itself."""

import signal
import threading
from typing import NoReturn


class HeldSignals:
    """A context in which signals wait. One that is still waiting at its end takes effect then.

    A second Ctrl-C does not wait.
    """

    def __init__(self) -> None:
        self.received: list[int] = []

    def __enter__(self) -> "HeldSignals":
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        self.before = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self.received and not error:
            self.leave()

    def leave(self) -> NoReturn:
        """As the signal would have. Without one, it was another worker that got it."""
        if signal.SIGINT in self.received:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _receive(self, number: int, _: object) -> None:
        self.received.append(number)
        if self.received.count(signal.SIGINT) > 1:
            self.leave()
