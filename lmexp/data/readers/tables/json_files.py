"""JSON Lines, and JSON documents: an array of rows, rows under one key, or one row. All are streamed."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from lmexp.checks import UserError
from lmexp.data.readers.files import suffix_of
from lmexp.data.readers.tables import cells
from lmexp.data.readers.tables.cells import HeaderCheck, Row
from lmexp.data.records import BadRow, Rejected

CHUNK_CHARS = 1 << 18
ENCODER = json.JSONEncoder(ensure_ascii=False)
NOT_SPACE = re.compile(r"\S")

Placed = tuple[str, Any]  # a JSON value, after its file and line


def json_rows(file: TextIO, path: Path, check_header: HeaderCheck) -> Iterator[Row | Rejected]:
    is_lines = _has_a_row_on_each_line(file, path)
    file.seek(0)
    items = _lines(file, path) if is_lines else _Document(file, path).rows(check_header)
    for where, item in items:
        try:
            value = cells.parse_json(item) if is_lines else cells.checked_json(item, _as_text(item))
            yield where, _as_row(value)
        except BadRow as error:
            yield Rejected(where, str(error))


def _has_a_row_on_each_line(file: TextIO, path: Path) -> bool:
    lines = (line.strip() for line in iter(lambda: file.readline(cells.MAX_RECORD_CHARS), "") if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if suffix_of(path) in (".jsonl", ".ndjson") and first != "{" and not first.startswith("["):
        return True
    return first.endswith(("}", "]")) and second.startswith(("{", "["))


def _lines(file: TextIO, path: Path) -> Iterator[Placed]:
    for number, line in enumerate(cells.limited_lines(file, path), start=1):
        if line.strip():
            yield f"{path}, line {number}", line


def _as_text(value: Any) -> str:
    """JSON in which only half of a surrogate pair is escaped, since the checks look for such escapes."""
    return ENCODER.encode(value).encode(errors="backslashreplace").decode()


def _as_row(value: Any) -> dict[str, Any]:
    """A bare string is a text or a prompt, and a bare list is a conversation."""
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"a record should be a JSON object with named fields, not a {type(value).__name__}")
    return value


class _Document:
    """Walks the outermost array or object, and lets the json module decode what is in it.

    ijson would misread some files: it refuses NaN, respells numbers, and makes "?" of half a surrogate pair.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.position, self.line = "", 0, 1

    def rows(self, check_header: HeaderCheck) -> Iterator[Placed]:
        if self._peek() == "[":
            yield from self._array()
            if self._peek():
                raise self._error("text follows the JSON array. Use one array, or one object on each line")
        while self._peek():
            yield from self._object(check_header)

    def _array(self) -> Iterator[Placed]:
        for _ in self._members("[", "]"):
            yield self._where(), self._value()

    def _object(self, check_header: HeaderCheck) -> Iterator[Placed]:
        """The rows under one of the object's keys, or else the object itself."""
        where, fields, rows_key = self._where(), {}, None
        for _ in self._members("{", "}"):
            key = str(self._value())
            self._expect(":")
            if self._peek() != "[" or check_header([key]) is None:
                fields[key] = self._value()
                continue
            items = self._array()
            head = list(itertools.islice(items, 1))
            if not any(isinstance(item, dict) and check_header(list(item)) is None for _, item in head):
                fields[key] = [item for _, item in (*head, *items)]
            elif rows_key is None:
                rows_key = key
                yield from itertools.chain(head, items)
            else:
                raise self._error(f"there are rows under both {rows_key!r} and {key!r}. Save each as a file")

        is_row = check_header(list(fields)) is None
        lists = [value for value in fields.values() if isinstance(value, list)]
        if rows_key is not None and is_row:
            raise UserError(f"{where}: this object is a row, and has more under {rows_key!r}. Remove either.")
        if rows_key is None and not is_row and len(lists) == 1:  # strings, or rows whose fields need naming
            yield from ((where, value) for value in lists[0])
        elif rows_key is None:
            yield where, fields

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Yields once before each member of an array or object, which the caller then reads."""
        self._expect(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = cells.DECODER.raw_decode(self.buffer, self.position)
                # Near the buffer's end, a number such as 1e-5 may be cut short.
                if end + len("e-") < len(self.buffer) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                end = len(self.buffer) if error.msg.startswith("Unterminated") else error.pos
                if end - self.position > cells.MAX_RECORD_CHARS:
                    break
                self._advance(error.pos)
                raise self._error(f"not valid JSON ({error.msg}). Correct it there") from None
            except RecursionError:
                raise self._error(cells.TOO_DEEP) from None
            except ValueError as error:  # an integer of thousands of digits
                raise self._error(f"not valid JSON ({error}). Correct it there") from None
        if end - self.position > cells.MAX_RECORD_CHARS:
            raise self._error(cells.TOO_LARGE)
        self._advance(end)
        return value

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            fix = "Correct it there" if self._peek() else "The file is cut off, so copy it again"
            raise self._error(f"not valid JSON ({character!r} should come here). {fix}")
        self.position += 1

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the file's end."""
        while not (found := NOT_SPACE.search(self.buffer, self.position)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _read_more(self) -> bool:
        """Doubles what lies ahead, unless the file has ended or that is more than a record may take."""
        ahead = len(self.buffer) - self.position
        chunk = self.file.read(max(ahead, CHUNK_CHARS)) if ahead <= cells.MAX_RECORD_CHARS else ""
        if chunk:
            self.buffer, self.position = self.buffer[self.position :] + chunk, 0
        return bool(chunk)

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _where(self) -> str:
        return f"{self.path}, line {self.line}"

    def _error(self, fault: str) -> UserError:
        return UserError(f"{self._where()}: {fault}.")
