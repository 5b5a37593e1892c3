"""Which kind of data a path holds, where no `data=` says so."""

from typing import Any

from lmexp.checks import UserError, listed
from lmexp.data.chat.preferences import SIDES
from lmexp.data.chat.source import PARTS, ChatData
from lmexp.data.chat.turns import is_turn
from lmexp.data.readers.fields import field_name
from lmexp.data.readers.files import suffix_of
from lmexp.data.readers.find import fetch
from lmexp.data.readers.tables import TABLE_SUFFIXES, read_rows
from lmexp.data.readers.text import TextData
from lmexp.data.records import Rejected

FILE_SOURCES = {
    "text": "lmexp.data.TextData",
    "chat": "lmexp.data.ChatData",
    "preferences": "lmexp.data.PreferenceData",
    "tokens": "lmexp.data.TokenData",
}


def detected_source(given: dict[str, Any]) -> dict[str, Any]:
    """The `data` of a config, from settings that name a path but no kind of source."""
    kind = detect_kind(str(listed(given["path"])[0]), given)
    defaults = {} if kind == "tokens" else {"splits": None}
    return {"_target_": FILE_SOURCES[kind], **defaults, **given}


def has_columns(given: dict[str, Any], fields: dict[str, Any] | None) -> bool:
    """Whether the path has conversations under these `data.fields`, or with None under the usual names."""
    try:
        chat = ChatData(given["path"], fields=fields, encoding=given.get("encoding") or "utf-8")
        return not isinstance(next(iter(chat.records()), None), Rejected | None)
    except UserError:
        return False


def detect_kind(path: str, options: dict[str, Any]) -> str:
    """`tokens`, `chat`, `preferences` or `text`, by the first file's type and its first row's fields."""
    if any(fetch(path).glob("train_tokens*.npy")):
        return "tokens"
    if mapped := options.get("fields"):
        if "text" in mapped:
            return "text"
        return "preferences" if "rejected" in mapped else "chat"
    file = TextData(path).files[0]
    if suffix_of(file) not in TABLE_SUFFIXES:
        return "text"
    chat = ChatData(str(file), encoding=options.get("encoding") or "utf-8")

    def has_prompt(names: list[str]) -> bool:
        """That is enough for a task in which the model writes the answers."""
        return any(name in PARTS["prompt"] for name in names)

    def problem(names: list[str]) -> str | None:
        return None if "text" in names or has_prompt(names) or _is_pair(names) else chat.check_fields(names)

    rows = read_rows(file, chat.encoding, problem, chat.notes.setdefault)
    first = next((row[1] for row in rows if not isinstance(row, Rejected)), {})
    names = [field_name(name) for name in first]
    if _is_pair(names):
        return "preferences"
    return "text" if "text" in names and chat.check_fields(names) and not is_turn(names) else "chat"


def _is_pair(names: list[str]) -> bool:
    return all(any(name in names for name in known) for known in SIDES.values())
