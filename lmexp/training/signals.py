"""SIGTERM and Ctrl-C as requests to stop at the next step's edge."""

import signal
import threading
from typing import Any, Self

import torch

from lmexp.runtime import processes


class StopRequests:
    """A second Ctrl-C stops at once; the last checkpoint stays valid."""

    def __enter__(self) -> Self:
        self._signal = 0
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def received(self) -> int:
        """The signal that any process has received, or 0."""
        counts = processes.total(
            torch.tensor([int(self._signal == number) for number in (signal.SIGINT, signal.SIGTERM)])
        )
        return signal.SIGTERM if counts[1] else signal.SIGINT if counts[0] else 0

    def _note(self, number: int, frame: Any) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
