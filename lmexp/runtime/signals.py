"""Ctrl-C and its kin."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# SIGHUP is a terminal that closes, SIGUSR2 is submitit's time limit, and SIGBREAK is Ctrl-Break on Windows.
NAMES = ("SIGUSR2", "SIGTERM", "SIGHUP", "SIGBREAK", "SIGINT")
STOP_SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


@contextmanager
def handled_by(
    handler: Callable[[int, Any], None] | signal.Handlers, numbers: Iterable[signal.Signals] = STOP_SIGNALS
) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    wanted = [number for number in numbers if on_main_thread and not _is_nohup(number)]
    previous = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def interrupt(number: int, frame: Any) -> None:
    """A handler that ends the program as Ctrl-C does."""
    error = KeyboardInterrupt()
    error.exit_code = 128 + number  # type: ignore[attr-defined]
    raise error


def _is_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
