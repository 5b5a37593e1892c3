"""Which kind of data a path holds, for `evaluate.py data.path=…` without `data=`."""

from typing import Any

from lmexp.data.chat.source import ChatData
from lmexp.data.readers.files import fetch, find_files, suffix_of
from lmexp.data.readers.tables import TABLE_SUFFIXES, field_name, read_rows
from lmexp.data.readers.text import TextData
from lmexp.data.records import Rejected


def detect_kind(path: str, options: dict[str, Any]) -> str:
    """`tokens`, `chat` or `text`, by the first file's type and its first row's fields."""
    if any(fetch(path).glob("train_tokens*.npy")):
        return "tokens"
    if mapped := options.get("fields"):
        return "text" if "text" in mapped else "chat"
    file = find_files(path, "data.path", TextData.suffixes)[0]
    if suffix_of(file) not in TABLE_SUFFIXES:
        return "text"
    chat = ChatData(str(file), encoding=options.get("encoding", "utf-8"))

    def problem(cells: list[str]) -> str | None:
        names = [field_name(cell) for cell in cells]
        return None if "text" in names else chat.check_fields(names)

    rows = (row for row in read_rows(file, chat.encoding, problem) if not isinstance(row, Rejected))
    names = [field_name(name) for name in next(rows, ("", {}))[1]]
    return "text" if "text" in names and chat.check_fields(names) else "chat"
