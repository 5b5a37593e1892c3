"""JSON Lines, and JSON documents: an array of rows, rows under one key, or one row. All are streamed."""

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
SPACE = re.compile(r"\s*")


def json_rows(file: TextIO, path: Path, check_header: HeaderCheck) -> Iterator[Row | Rejected]:
    is_lines = _has_a_row_on_each_line(file, path)
    file.seek(0)
    if not is_lines:
        yield from _Document(file, path, check_header).rows()
        return
    for number, line in enumerate(cells.limited_lines(file, path), start=1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield where, _as_row(cells.parse_json(line))
            except BadRow as error:
                yield Rejected(where, str(error))


def _has_a_row_on_each_line(file: TextIO, path: Path) -> bool:
    lines = (line.strip() for line in iter(lambda: file.readline(cells.MAX_RECORD_CHARS), "") if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if suffix_of(path) in (".jsonl", ".ndjson") and first != "{" and not first.startswith("["):
        return True
    return first.endswith(("}", "]")) and second.startswith(("{", "["))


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
    """Walks the outermost array or object, and lets the json module decode what is in it."""

    def __init__(self, file: TextIO, path: Path, check_header: HeaderCheck) -> None:
        self.file, self.path, self.check_header = file, path, check_header
        self.buffer, self.position, self.line = "", 0, 1

    def rows(self) -> Iterator[Row | Rejected]:
        if self._peek() == "[":
            yield from self._array()
            if self._peek():
                raise UserError(
                    f"{self.path}: text follows the JSON array. Use one array, or one object on each line."
                )
        while self._peek():
            yield from self._object()

    def _array(self) -> Iterator[Row | Rejected]:
        self._expect("[")
        while self._peek() != "]":
            where = self._where()
            value, text = self._value()
            yield _checked(where, value, text)
            self._separator("]")
        self._expect("]")

    def _object(self) -> Iterator[Row | Rejected]:
        where, fields, texts = self._where(), {}, []
        rows_key = None
        self._expect("{")
        while self._peek() != "}":
            key = str(self._value()[0])
            self._expect(":")
            if not self._holds_rows(key):
                fields[key], text = self._value()
                texts.append(text)
            elif rows_key is None:
                rows_key = key
                yield from self._array()
            else:
                raise UserError(
                    f"{self.path} has rows under both {rows_key!r} and {key!r}. Save each as its own file."
                )
            self._separator("}")
        self._expect("}")

        is_row = self.check_header(list(fields)) is None
        lists = [value for value in fields.values() if isinstance(value, list)]
        if rows_key is not None and is_row:
            raise UserError(
                f"{where}: this object is a row, and has more rows under {rows_key!r}. Remove either."
            )
        if rows_key is None and not is_row and len(lists) == 1:  # strings, or rows whose fields need naming
            yield from (_checked(where, value, json.dumps(value)) for value in lists[0])
        elif rows_key is None:
            yield _checked(where, fields, "".join(texts))

    def _holds_rows(self, key: str) -> bool:
        """Whether an array comes next whose first item has the expected fields."""
        if self._peek() != "[" or self.check_header([key]) is None:
            return False
        self._fill(CHUNK_CHARS)
        start = SPACE.match(self.buffer, self.position + 1).end() - self.position  # type: ignore[union-attr]
        if not self.buffer.startswith("{", self.position + start):
            return False
        return self.check_header(list(self._decode(start)[0])) is None

    def _value(self) -> tuple[Any, str]:
        self._peek()
        value, end = self._decode(0)
        text = self.buffer[self.position : end]
        self._advance(end)
        return value, text

    def _decode(self, skipped: int) -> tuple[Any, int]:
        """The value that starts `skipped` characters ahead, and its end in the buffer."""
        wanted = CHUNK_CHARS // 4
        while True:
            is_last = not self._fill(wanted)
            try:
                value, end = cells.DECODER.raw_decode(self.buffer, self.position + skipped)
                is_whole = end < len(self.buffer) or is_last  # or a number may go on in the next chunk
                if is_whole and end - self.position <= cells.MAX_RECORD_CHARS:
                    return value, end
            except RecursionError:
                raise UserError(f"{self._where()}: {cells.TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if is_last or not is_cut:
                    self._advance(error.pos)
                    raise UserError(
                        f"{self._where()}: not valid JSON ({error.msg}). Correct it there."
                    ) from None
            except ValueError as error:  # an integer of thousands of digits
                raise UserError(f"{self._where()}: not valid JSON ({error}). Correct it there.") from None
            if len(self.buffer) - self.position > cells.MAX_RECORD_CHARS:
                raise UserError(f"{self._where()}: {cells.TOO_LARGE}.")
            wanted = 2 * (len(self.buffer) - self.position)

    def _separator(self, closing: str) -> None:
        if self._peek() == ",":
            self._expect(",")
        elif self._peek() != closing:
            raise UserError(f"{self._where()}: a comma or {closing} should follow. Is the file cut off?")

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise UserError(
                f"{self._where()}: not valid JSON ({character} should come here). Correct it there."
            )
        self.position += 1

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while self._fill(1):
            self._advance(SPACE.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer):
                return self.buffer[self.position]
        return ""

    def _fill(self, count: int) -> bool:
        """Whether so many characters lie ahead."""
        if len(self.buffer) - self.position < count:
            self.buffer = self.buffer[self.position :] + self.file.read(max(count, CHUNK_CHARS))
            self.position = 0
        return len(self.buffer) - self.position >= count

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _where(self) -> str:
        return f"{self.path}, line {self.line}"


def _checked(where: str, value: Any, text: str) -> Row | Rejected:
    try:
        cells.check_json(value, text)
        return where, _as_row(value)
    except BadRow as error:
        return Rejected(where, str(error))
