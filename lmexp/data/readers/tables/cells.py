"""What the table formats share: rows, cells, JSON values, and the limits on a record."""

import ast
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from lmexp.checks import UserError
from lmexp.data.readers.fields import field_name
from lmexp.data.records import BadRow

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64
MAX_TITLE_LINES = 50
TOO_LARGE = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters; split it"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels; flatten it"

Row = tuple[str, dict[str, Any]]
# Given a row's cells as field names: None if they are the expected ones, else what is wrong.
HeaderCheck = Callable[[list[str]], str | None]
Note = Callable[[str, str], object]  # takes a warning and its place


class _Spelled(float):
    """As text it is what the file says: 1.50 stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


# Python writes an empty cell of a pandas table as NaN.
DECODER = json.JSONDecoder(parse_float=_Spelled, parse_constant=lambda name: None if name == "NaN" else name)


def cell_text(value: Any, name: str) -> str:
    """A cell as text. Numbers and truth values are spelled as in JSON."""
    if value is None:
        return ""
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"{name!r} should be text, not a {type(value).__name__}")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(f"not valid JSON ({getattr(error, 'msg', error)}); each record takes one line") from None
    return checked_json(value, text)


def parse_cell(text: str) -> Any:
    """A list or object in a spreadsheet's cell: as JSON, or as pandas writes Python's own."""
    try:
        return parse_json(text)
    except BadRow:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy puts a line break between the items of an array, and no comma.
            return parse_json(json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {"))))
        raise


def checked_json(value: Any, text: str) -> Any:
    """Refuses what later steps would fail on. A look at its JSON `text` spares most values the slow checks."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            members = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for item in itertools.chain(*members) if isinstance(item, list | dict)]
        if level:
            raise BadRow(TOO_DEEP)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadRow("it holds half of a \\ud… surrogate pair, which is not text; remove it") from None
    return value


def limited_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep their marks


def likeliest_header(rows: list[list[str]]) -> list[str]:
    """The row to quote when none has the expected names. A title has one cell, so more cells are preferred."""
    return max(rows, key=lambda row: min(sum(map(bool, row)), 2), default=[])


def check_distinct(header: list[str], where: str) -> None:
    names = [field_name(cell) for cell in header if cell.strip()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
