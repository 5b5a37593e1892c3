"""What `data=text` and `data=chat` share: the user's files, their field names and their domains."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from lmexp.checks import Count, Share, UserError, listed
from lmexp.data.readers.fields import Fields, field_name, found_fields, quoted
from lmexp.data.readers.files import check_encoding, name_of
from lmexp.data.readers.find import find_files
from lmexp.data.readers.splits import Use, by_use
from lmexp.data.readers.tables import TABLE_SUFFIXES, read_rows
from lmexp.data.readers.tables.cells import Row, cell_text
from lmexp.data.records import BadRow, Record, Rejected, Turn
from lmexp.data.source import DataSource
from lmexp.runtime.files import digest, file_digest

DOMAIN_FIELDS = ("domain", "category", "source")
# A folder of pages has more files than this, and on average fewer documents in each than that.
FEW_FILES, FEW_DOCUMENTS = 20, 5


class Unusable(Exception):
    """A well-formed row with nothing to learn from. It is dropped and counted."""


class FileSource(DataSource):
    suffixes: ClassVar[frozenset[str]] = TABLE_SUFFIXES
    mappable: ClassVar[tuple[str, ...]]  # the keys that `fields` may have

    def __init__(
        self,
        path: str | list[str] | None,
        val_path: str | list[str] | None = None,
        val_fraction: Share | None = None,
        max_documents: Count | None = None,
        fields: dict[str, str | None] | None = None,
        domain_field: str | None = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        splits: bool | None = None,
        system: str | None = None,
        special_tokens: bool | None = None,
    ) -> None:
        super().__init__(val_fraction, max_documents, system)
        self.special_tokens = bool(special_tokens)
        if special_tokens and self.kind == "chat":
            raise UserError(
                "data.special_tokens is for text that is formatted already. Drop it, or use data=text."
            )
        if not path:
            raise UserError(f"data={self.kind} needs data.path=<a file, folder or glob>.")
        check_encoding(encoding)
        self.fields = {field_name(ours): field_name(theirs or "") for ours, theirs in (fields or {}).items()}
        if unknown := sorted(self.fields.keys() - set(self.mappable)):
            raise UserError(
                f"data.fields: {unknown[0]!r} is not one of {', '.join(self.mappable)}. "
                f"Write lmexp's name first, as in 'data.fields={{{self.mappable[0]}: {unknown[0]}}}'."
            )
        self.path, self.encoding, self.skip_bad_rows = path, encoding, skip_bad_rows
        self.domain_field = field_name(domain_field) if domain_field else domain_field
        self._named_fields = set(self.fields)  # that the user has mapped, or has been told of
        self._short_names: dict[Path, str] = {}  # of the files that were found rather than named
        self._versions: dict[Path, tuple[str, int]] = {}  # as they were fingerprinted
        self._assign_files(path, val_path, by_name=splits is not False)

    def _assign_files(self, path: str | list[str], val_path: str | list[str] | None, by_name: bool) -> None:
        self.val_files: list[Path] = []
        if val_path:
            given = self._find(val_path, "data.val_path", by_name)
            self.val_files = given["validation"] or given["train"] or given["test"] or given["description"]
        held_out = {file.resolve() for file in self.val_files}
        self.left_out = {
            use: [file for file in files if file.resolve() not in held_out]
            for use, files in self._find(path, "data.path", by_name).items()
        }
        # Files of one split alone, such as a folder of test shards, are what the user asks for.
        main = next((use for use, files in self.left_out.items() if files), None)
        if main is None:
            raise UserError("data.val_path names every file of data.path. Drop it to split automatically.")
        self.files = self.left_out.pop(main)
        if not val_path:
            self.val_files = self.left_out.pop("validation", [])
        self.has_validation = bool(self.val_files)

    def _find(self, paths: str | list[str], key: str, by_name: bool) -> dict[Use, list[Path]]:
        found = [each for path in listed(paths) for each in find_files(path, key, self.suffixes)]
        self._short_names |= {file: inside.as_posix() for file, inside in found if inside}
        return by_use(found if by_name else [each._replace(inside=None) for each in found])

    def content_of(self, row: dict[str, Any]) -> str | list[Turn]:
        """The row's document or conversation, given fields that `check_fields` accepts."""
        raise NotImplementedError

    def check_fields(self, names: list[str]) -> str | None:
        """None if a row with these fields can be read, else what is wrong and how to mend it."""
        raise NotImplementedError

    def __str__(self) -> str:
        return ", ".join(listed(self.path))

    def layout(self) -> dict[str, list[str]]:
        if not self._short_names:
            return {}
        uses = {"train": self.files, "validation": self.val_files}
        uses |= {f"left out: {use}": files for use, files in self.left_out.items()}
        short = self._short_names
        return {use: [short.get(file, file.name) for file in files] for use, files in uses.items() if files}

    def records(self) -> Iterator[Record | Rejected]:
        for file in self.files:
            yield from self.read(file)

    def validation_records(self) -> Iterator[Record | Rejected]:
        for file in self.val_files:
            yield from self.read(file)

    def content_fingerprint(self) -> str:
        self._versions = {file: _version(file) for file in (*self.files, *self.val_files)}
        splits = [
            [(file.name, self._versions[file][0]) for file in files] for files in (self.files, self.val_files)
        ]
        return digest(splits, self.fields, self.domain_field, self.encoding)

    def check_unchanged(self) -> None:
        for file, version in self._versions.items():
            if _version(file) != version:
                raise UserError(f"{file} changed while it was read. Start again once it is complete.")

    def _pooled_domains(self) -> set[str]:
        files = [*self.files, *self.val_files]
        is_pages = len(files) > FEW_FILES and len(self._survey[0]) < FEW_DOCUMENTS * len(self.files)
        return {name_of(file) for file in files} if is_pages else set()

    def rows(self, file: Path) -> Iterator[Row | Rejected]:
        return read_rows(file, self.encoding, self.check_fields, self.notes.setdefault)

    def record_of(self, row: dict[str, Any], domain: str, where: str) -> Record:
        return Record(self.content_of(row), domain, where)

    def read(self, file: Path) -> Iterator[Record | Rejected]:
        name = name_of(file)
        for item in self.rows(file):
            if isinstance(item, Rejected):
                yield item
                continue
            where, raw = item
            try:
                row = Fields(raw)
                if problem := self.check_fields(list(row)):
                    raise BadRow(problem)
                record = self.record_of(row, self._domain_of(row) or name, where)
                if self.kind == "chat":
                    record.source_row = raw
                self._note_unread(row, where)
                yield record
            except (BadRow, Unusable) as error:
                yield Rejected(where, str(error), broken=isinstance(error, BadRow))

    def _note_unread(self, row: Fields, where: str) -> None:
        """Any field could be meant to steer training, so each one that is not read is named once."""
        if unread := [name for name in row.unread() if name not in self._named_fields]:
            self._named_fields.update(unread)
            note = f"These fields are not read, so they have no effect: {quoted(unread)}"
            if "label" in self.mappable:
                note += ". If 0 or false in one should leave its row out, set 'data.fields={label: NAME}'"
            self.notes[note] = where

    def _domain_of(self, row: dict[str, Any]) -> str:
        if self.domain_field is None:
            labels = (row.get(name) for name in DOMAIN_FIELDS)
            label = next((each for each in labels if isinstance(each, str | int) and each != ""), "")
            return str(label).strip()
        if self.domain_field not in row:
            raise BadRow(f"data.domain_field is {self.domain_field!r}, but {found_fields(list(row))}")
        return cell_text(row[self.domain_field], self.domain_field).strip()


def _version(file: Path) -> tuple[str, int]:
    """Both the digest and the date: an edit may keep the date, and one that was undone keeps the digest."""
    modified = file.stat().st_mtime_ns
    return file_digest(file), modified
