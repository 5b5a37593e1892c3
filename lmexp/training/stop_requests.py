"""Ctrl-C and its kin as requests to stop at the next step's edge."""

import signal
from typing import Any

import torch

from lmexp.runtime import processes
from lmexp.runtime.signals import STOP_SIGNALS


class StopRequests:
    """A signal handler. A second Ctrl-C stops at once; the last checkpoint stays valid."""

    def __init__(self) -> None:
        self._received: set[int] = set()

    def __call__(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)

    def received(self) -> int:
        """The first of STOP_SIGNALS that any process has received, or 0."""
        counts = processes.total(torch.tensor([int(number in self._received) for number in STOP_SIGNALS]))
        return next((number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0)
