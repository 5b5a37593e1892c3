"""Standard output and error that cannot end a job."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_warnings: set[str] = set()


@contextmanager
def harmless_output() -> Iterator[None]:
    """The job goes on when its pipe or terminal is closed, and when a character has no place in the encoding."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # Redirected on Windows, it would have the system's code page.
            stream.reconfigure(encoding="utf-8" if os.name == "nt" else None, errors="backslashreplace")
    output: Any = _Closable(sys.stdout)
    errors: Any = _Closable(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()


class _Closable:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        try:
            return self.stream.write(text)
        except OSError:
            self._discard_from_now_on()
            return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            self._discard_from_now_on()

    def _discard_from_now_on(self) -> None:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class LabelledLines(io.StringIO):
    """Passes on the whole lines that it `keeps`, each behind a label. It is no terminal, so progress comes as lines."""

    def __init__(self, stream: TextIO, label: str, keeps: Callable[[str], bool] | None = None) -> None:
        super().__init__()
        self.stream, self.label, self.begun = stream, label, ""
        self.keeps = keeps or (lambda line: True)

    def write(self, text: str) -> int:
        *lines, self.begun = (self.begun + text).split("\n")
        self.stream.write("".join(f"{self.label}{line}\n" for line in lines if self.keeps(line)))
        self.stream.flush()
        return len(text)


def one_line_in(seconds: float) -> Callable[[str], bool]:
    last = time.monotonic()

    def is_due(line: str) -> bool:
        nonlocal last
        if time.monotonic() - last < seconds:
            return False
        last = time.monotonic()
        return True

    return is_due


def is_no_repeated_warning(line: str) -> bool:
    """Within this process."""
    is_repeated = line in _warnings
    if line.startswith("Warning: "):
        _warnings.add(line)
    return not is_repeated
