"""Ctrl-C and its kin as requests to stop at the next step's edge."""

import signal
import threading
from typing import Any, Self

import torch

from lmexp.runtime import processes

# SIGHUP is a terminal that closes, SIGUSR2 is submitit's time limit, and SIGBREAK is Ctrl-Break on Windows.
NAMES = ("SIGUSR2", "SIGTERM", "SIGHUP", "SIGBREAK", "SIGINT")
STOP_SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


class StopRequests:
    """A second Ctrl-C stops at once; the last checkpoint stays valid."""

    def __enter__(self) -> Self:
        self._received: set[int] = set()
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [number for number in STOP_SIGNALS if on_main_thread and not _is_nohup(number)]
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def received(self) -> int:
        """The first of STOP_SIGNALS that any process has received, or 0."""
        counts = processes.total(torch.tensor([int(number in self._received) for number in STOP_SIGNALS]))
        return next((number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)


def _is_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
