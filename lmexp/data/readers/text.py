"""`data=text`: documents from plain text, or from the `text` field of a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from lmexp.checks import UserError
from lmexp.data.readers.fields import found_fields
from lmexp.data.readers.file_source import FileSource, Unusable
from lmexp.data.readers.files import name_of, open_text, suffix_of
from lmexp.data.readers.tables import TABLE_SUFFIXES
from lmexp.data.readers.tables.cells import cell_text
from lmexp.data.records import Record, Rejected

SEPARATOR = "<|endoftext|>"
SEPARATOR_IN_A_LINE = f"{SEPARATOR} stands inside a line. To end a document, give it a line of its own"
MAX_PART_CHARS = 65_536
MIN_PART_CHARS = 512
LONE_FILE_PARTS = 256
BINARY = "\0" * 8  # decodes without an error, but no text has it


class TextData(FileSource):
    suffixes = TABLE_SUFFIXES | {".txt", ".text", ".md", ".rst", ".raw"}
    mappable = ("text",)

    def check_fields(self, names: list[str]) -> str | None:
        wanted = self.fields.get("text", "text")
        if wanted in names:
            return None
        return (
            f"there is no field {wanted!r}; {found_fields(names)}. "
            "Name the right one with 'data.fields={text: NAME}', or use data=chat for conversations"
        )

    def content_of(self, row: dict[str, Any]) -> str:
        name = self.fields.get("text", "text")
        if text := _trimmed(cell_text(row[name], name)):
            return text
        raise Unusable("empty text")

    def read(self, file: Path) -> Iterator[Record | Rejected]:
        if suffix_of(file) in TABLE_SUFFIXES:
            yield from super().read(file)
            return
        with open_text(file, self.encoding) as text:
            limit = MAX_PART_CHARS
            if self.files == [file] and not self.has_validation and self.val_fraction < 1:
                limit = _part_chars_of_lone_file(text)
            for record in _documents(text, limit, name_of(file), str(file)):
                if BINARY in record.content:
                    raise UserError(
                        f"{file} holds binary data. Convert it to text, or give it its type's ending."
                    )
                if SEPARATOR in record.content and not self.special_tokens:
                    self.notes.setdefault(SEPARATOR_IN_A_LINE, str(file))
                yield record


def _trimmed(text: str) -> str:
    """Without the blank lines around it; the first line keeps its indentation."""
    start = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, start) + 1 :].rstrip()


def _part_chars_of_lone_file(file: TextIO) -> int:
    """A small file without separators needs small parts, or there would be too few to hold some out."""
    head = file.read(MAX_PART_CHARS * LONE_FILE_PARTS)
    file.seek(0)
    separated = SEPARATOR in head and SEPARATOR in map(str.strip, head.split("\n"))
    return MAX_PART_CHARS if separated else max(MIN_PART_CHARS, len(head) // LONE_FILE_PARTS)


def _documents(file: TextIO, limit: int, domain: str, where: str) -> Iterator[Record]:
    """Text between separator lines. A document longer than `limit` comes in parts, cut at line ends."""
    lines: list[str] = []
    size, continued = 0, False

    def take(complete: bool) -> Iterator[Record]:
        nonlocal size, continued
        text = "".join(lines)
        if text.strip():
            if not continued:
                text = _trimmed(text) + text[len(text.rstrip()) :]
            yield Record(text.rstrip() if complete else text, domain, where, complete)
        lines.clear()
        size, continued = 0, not complete

    for line in iter(lambda: file.readline(limit), ""):
        if SEPARATOR in line and line.strip() == SEPARATOR:
            yield from take(complete=True)
            continue
        if size + len(line) > limit and (line.strip() or size > 2 * limit):
            yield from take(complete=False)
        lines.append(line)
        size += len(line)
    yield from take(complete=True)
