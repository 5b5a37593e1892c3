"""The terminal. Whatever is printed stays text: it is never markup, and control codes are shown, not sent."""

import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from lmexp.runtime import processes
from lmexp.runtime.files import digest

T = TypeVar("T")
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
LOG_WIDTH = 160  # of tables that go to a file
PLAIN_INTERVAL = 30  # seconds between progress lines that go to a file
LARGEST_IN_FULL = 1e10  # a float from here on gets an exponent

_console = Console(
    markup=False,
    emoji=False,
    highlight=False,
    force_jupyter=False,
    width=None if sys.stdout.isatty() else LOG_WIDTH,
)
_is_quiet = False
_said: Path | None = None  # within `without_repeats`


@contextmanager
def quiet(is_quiet: bool = True) -> Iterator[None]:
    """Within the block only warnings, notes and progress are shown."""
    global _is_quiet
    before, _is_quiet = _is_quiet, _is_quiet or is_quiet
    try:
        yield
    finally:
        _is_quiet = before


@contextmanager
def without_repeats(said: Path) -> Iterator[None]:
    """For the jobs of a sweep, which would each give the same warnings and notes.

    Each text leaves an empty file in the folder `said`, where the sweep's other processes see it too.
    """
    global _said
    before, _said = _said, said
    try:
        yield
    finally:
        _said = before


def _is_new(text: str) -> bool:
    if _said is None:
        return True
    try:
        (_said / digest(text)).touch(exist_ok=False)
    except OSError as error:  # a full disk must not hide a warning
        return not isinstance(error, FileExistsError)
    return True


def printable(text: object) -> str:
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(text: str = "", style: str = "", end: str = "\n") -> None:
    say_parts([(text, style)], end)


def say_parts(parts: Iterable[tuple[str, str]], end: str = "\n") -> None:
    """Print (text, style) pairs. Of the processes of a torchrun job, only the first speaks."""
    if not _is_quiet:
        _print(parts, end)


def note(text: str) -> None:
    """Something that changes the result, so that even a quiet job says it."""
    if _is_new(text):
        _print([(text, "")])


def _print(parts: Iterable[tuple[str, str]], end: str = "\n") -> None:
    if processes.is_main():
        styled = [(printable(text), style) for text, style in parts]
        _console.print(Text.assemble(*styled), end=end, soft_wrap=True)


def warn(text: str, from_any_process: bool = False) -> None:
    if (from_any_process or processes.is_main()) and _is_new(text):
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)


def error(text: str) -> None:
    print(f"Error: {printable(text)}", file=sys.stderr, flush=True)


def is_terminal() -> bool:
    return _console.is_terminal


def facts(title: str, values: dict[str, Any]) -> None:
    """Names and values, one to a line. Nothing is wrapped, so paths and commands can be copied."""
    say(f"\n{title}", "bold")
    width = max(map(len, values), default=0)
    for name, value in values.items():
        say_parts([(f"  {name:<{width}}  ", "dim"), (cell(value), "")])


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    if _is_quiet or not processes.is_main():
        return
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        grid.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell(value))) for value in row))
    say(f"\n{title}", "bold")
    _console.print(grid)


def cell(value: Any) -> str:
    if isinstance(value, float) and abs(value) >= 1000:
        return f"{value:,.0f}" if abs(value) < LARGEST_IN_FULL else f"{value:.3g}"
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) >= 0.01 else f"{value:.3g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else str(value)


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


class Bar:
    """A bar with the time left on a terminal; elsewhere, plain lines."""

    def __init__(self, label: str, total: int, done: int, live: Progress | None) -> None:
        self.label, self.total, self.live = label, total, live
        self.first, self.note = done, ""
        self.started = self.printed = time.monotonic()
        self.task = live.add_task(label, total=total, completed=done, note="") if live else None

    def restart_clock(self) -> None:
        """After work that says nothing of the time left."""
        self.started = time.monotonic()

    def update(self, done: int, note: str | None = None) -> None:
        """Without a terminal, the first `note` is shown at once, and then a line now and then."""
        now = time.monotonic()
        is_first_note = note and not (self.note or _is_quiet)
        self.note = note or self.note
        if self.live and self.task is not None:
            self.live.update(self.task, completed=done, note=self.note)
        elif is_first_note or now - self.printed > PLAIN_INTERVAL:
            seconds_each = (now - self.started) / max(done - self.first, 1)
            left = timedelta(seconds=round(seconds_each * max(self.total - done, 0)))
            parts = f"{self.label} {done}/{self.total}", self.note, f"{left} left"
            _print([("  ".join(filter(None, parts)), "")])
            self.printed = now


@contextmanager
def bar(label: str, total: int, done: int = 0) -> Iterator[Bar]:
    if not (is_terminal() and processes.is_main()):
        yield Bar(label, total, done, None)
        return
    columns = TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, TextColumn("{task.fields[note]}"), console=_console, transient=True, refresh_per_second=2
    ) as live:
        yield Bar(label, total, done, live)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with bar(label, total) as progress:
        for done, item in enumerate(items, start=1):
            yield item
            progress.update(done)
