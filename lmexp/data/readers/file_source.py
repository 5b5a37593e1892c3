"""What `data=text` and `data=chat` share: the user's files, their field names and their domains."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from lmexp.checks import Count, Share, UserError
from lmexp.data.readers.files import check_encoding, find_files, name_of
from lmexp.data.readers.tables import TABLE_SUFFIXES, cell_text, field_name, read_rows
from lmexp.data.records import BadRow, Record, Rejected, Turn
from lmexp.data.source import DataSource
from lmexp.runtime.files import digest, file_digest

DOMAIN_FIELDS = ("domain", "category", "source")


class Unusable(Exception):
    """A well-formed row with nothing to learn from. It is dropped and counted."""


class FileSource(DataSource):
    suffixes: ClassVar[frozenset[str]] = TABLE_SUFFIXES
    mappable: ClassVar[tuple[str, ...]]  # the keys that `fields` may have

    def __init__(
        self,
        path: str | None,
        val_path: str | None = None,
        val_fraction: Share | None = None,
        max_documents: Count | None = None,
        fields: dict[str, str] | None = None,
        domain_field: str | None = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
    ) -> None:
        super().__init__(val_fraction, max_documents)
        if not path:
            raise UserError(f"data={self.kind} needs data.path=<a file, folder or glob>.")
        check_encoding(encoding)
        self.fields = {field_name(ours): field_name(theirs) for ours, theirs in (fields or {}).items()}
        if unknown := sorted(self.fields.keys() - set(self.mappable)):
            raise UserError(
                f"data.fields: {unknown[0]!r} is not one of {', '.join(self.mappable)}. "
                f"Write lmexp's name first, as in 'data.fields={{{self.mappable[0]}: {unknown[0]}}}'."
            )
        self.path, self.encoding, self.skip_bad_rows = path, encoding, skip_bad_rows
        self.domain_field = domain_field and field_name(domain_field)
        self.has_validation = bool(val_path)
        self.val_files = find_files(val_path, "data.val_path", self.suffixes) if val_path else []
        held_out = {file.resolve() for file in self.val_files}
        found = find_files(path, "data.path", self.suffixes)
        self.files = [file for file in found if file.resolve() not in held_out]
        if not self.files:
            raise UserError("data.val_path names every file of data.path. Drop it to split automatically.")

    def content_of(self, row: dict[str, Any]) -> str | list[Turn]:
        """The row's document or conversation, given fields that `check_fields` accepts."""
        raise NotImplementedError

    def check_fields(self, names: list[str]) -> str | None:
        """None if a row with these fields can be read, else what is wrong and how to mend it."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self.path

    def records(self) -> Iterator[Record | Rejected]:
        for file in self.files:
            yield from self.read(file)

    def validation_records(self) -> Iterator[Record | Rejected]:
        for file in self.val_files:
            yield from self.read(file)

    def content_fingerprint(self) -> str:
        splits = [
            [(file.name, file_digest(file)) for file in files] for files in (self.files, self.val_files)
        ]
        return digest(splits, self.fields, self.domain_field, self.encoding)

    def read(self, file: Path) -> Iterator[Record | Rejected]:
        name = name_of(file)
        for item in read_rows(file, self.encoding, self._check_header):
            if isinstance(item, Rejected):
                yield item
                continue
            where, raw = item
            try:
                row = {field_name(key): value for key, value in raw.items()}
                if len(row) < len(raw) and "" not in row:
                    raise BadRow("two fields differ only in letter case; rename one")
                if problem := self.check_fields(list(row)):
                    raise BadRow(problem)
                yield Record(self.content_of(row), self._domain_of(row) or name, where)
            except (BadRow, Unusable) as error:
                yield Rejected(where, str(error), broken=isinstance(error, BadRow))

    def _check_header(self, cells: list[str]) -> str | None:
        return self.check_fields([field_name(cell) for cell in cells])

    def _domain_of(self, row: dict[str, Any]) -> str:
        if self.domain_field is None:
            labels = (row.get(name) for name in DOMAIN_FIELDS)
            return next(
                (str(label).strip() for label in labels if isinstance(label, str | int) and label != ""), ""
            )
        if self.domain_field not in row:
            raise BadRow(f"data.domain_field is {self.domain_field!r}, but {found_fields(list(row))}")
        return cell_text(row[self.domain_field], self.domain_field).strip()


def found_fields(names: list[str]) -> str:
    return "the fields found are " + (", ".join(repr(name[:40]) for name in names[:20]) or "none")
