"""A row's fields by name, and which of them nothing has read."""

import re
from collections.abc import Iterable
from typing import Any

from lmexp.data.records import BadRow

IDENTIFIER = re.compile(r"(.*[_ ])?id|uuid|idx|index", re.IGNORECASE)


class Fields(dict[str, Any]):
    """A row with its names in lower case. It remembers which were looked up, so the rest can be named."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__((field_name(name), value) for name, value in row.items())
        if len(self) < len(row) and "" not in self:
            raise BadRow("two fields differ only in letter case; rename one")
        self.as_given = row
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def read_all(self) -> dict[str, Any]:
        """The row as it was given, for a reader that takes every field."""
        self._read.update(self)
        return self.as_given

    def unread(self) -> list[str]:
        return [name for name, value in self.items() if name not in self._read and may_matter(name, value)]


def field_name(name: str) -> str:
    return name.strip().casefold()


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def first_filled(row: dict[str, Any], names: Iterable[str]) -> Any:
    return next((row[name] for name in names if is_filled(row.get(name))), None)


def may_matter(name: str, value: Any) -> bool:
    """Any field could be a weight or a mask, except an empty one, an id, and the metadata that datatrove writes."""
    return is_filled(value) and not IDENTIFIER.fullmatch(name) and name != "metadata"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names)


def found_fields(names: list[str]) -> str:
    return "the fields found are " + (quoted(names[:20]) or "none")
