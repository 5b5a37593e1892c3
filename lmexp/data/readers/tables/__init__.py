"""Rows of JSON, CSV, TSV, xlsx, Parquet and Arrow files, each with the place it came from."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from lmexp.checks import UserError
from lmexp.data.readers.fields import Fields, field_name
from lmexp.data.readers.files import open_text, suffix_of
from lmexp.data.readers.tables.cells import HeaderCheck, Note, Row
from lmexp.data.readers.tables.delimited import delimited_rows
from lmexp.data.readers.tables.json_files import json_rows
from lmexp.data.records import BadRow, Rejected
from lmexp.tracking import console

T = TypeVar("T")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = frozenset({*JSON_SUFFIXES, *ARROW_SUFFIXES, ".csv", ".tsv", ".xlsx"})


def read_rows(path: Path, encoding: str, check_fields: HeaderCheck, note: Note) -> Iterator[Row | Rejected]:
    def check_header(cells: list[str]) -> str | None:
        return check_fields([field_name(cell) for cell in cells])

    suffix = suffix_of(path)
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a workbook of a kind that lmexp cannot read. Save it as .xlsx or CSV.")
    if suffix == ".xlsx":
        from lmexp.data.readers.tables.workbook import workbook_rows

        yield from workbook_rows(path, check_header, note)
    elif suffix in ARROW_SUFFIXES:
        from lmexp.data.readers.tables.arrow import arrow_rows

        yield from arrow_rows(path)
    else:
        with open_text(path, encoding) as file:
            opening = file.read(4096).lstrip()[:1]
            file.seek(0)
            if not opening:
                return
            if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and opening in "[{"):
                yield from json_rows(file, path, check_header)
            else:
                yield from delimited_rows(file, path, check_header, note)


def convert_rows(
    path: Path, encoding: str, check_fields: HeaderCheck, convert: Callable[[Fields, str], T]
) -> list[T]:
    """Reads a table in which no row may be skipped. `convert` gets each row and its place."""

    def warn(warning: str, where: str) -> None:
        console.warn(f"{where}: {warning}.")

    converted = []
    for row in read_rows(path, encoding, check_fields, warn):
        if isinstance(row, Rejected):
            raise UserError(f"{row.where}: {row.reason}.")
        where, raw = row
        try:
            fields = Fields(raw)
            if problem := check_fields(list(fields)):
                raise BadRow(problem)
            converted.append(convert(fields, where))
        except BadRow as error:
            raise UserError(f"{where}: {error}.") from None
    return converted
