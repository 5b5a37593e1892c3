"""Rows of JSON Lines, JSON arrays, CSV, TSV and Parquet files, each with the place it came from."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lmexp.checks import UserError
from lmexp.data.readers.files import open_text, suffix_of
from lmexp.data.records import BadRow, Rejected

TABLE_SUFFIXES = frozenset({".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"})
MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64
MAX_ARRAY_CHARS = 500_000_000  # an array is parsed in memory
MAX_TITLE_LINES = 50
WHITESPACE = re.compile(r"\s*")
TOO_LARGE = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters; split it"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels; flatten it"

Row = tuple[str, dict[str, Any]]
# Given a row's cells as field names: None if they are the expected ones, else what is wrong.
HeaderCheck = Callable[[list[str]], str | None]


class _Spelled(float):
    """As text it is what the file says: 1.50 stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


# Python writes an empty cell of a pandas table as NaN.
DECODER = json.JSONDecoder(parse_float=_Spelled, parse_constant=lambda name: None if name == "NaN" else name)


def field_name(name: str) -> str:
    return name.strip().casefold()


def cell_text(value: Any, name: str) -> str:
    """A cell as text. Numbers and truth values are spelled as in JSON."""
    if value is None or isinstance(value, str):
        return value or ""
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
    _check_json(value, text)
    return value


def read_rows(path: Path, encoding: str, check_header: HeaderCheck) -> Iterator[Row | Rejected]:
    suffix = suffix_of(path)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook. Save the sheet as CSV.")
    if suffix == ".parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path, encoding) as file:
        opening = file.read(4096).lstrip()[:1]
        file.seek(0)
        if not opening:
            return
        if suffix in (".csv", ".tsv") or (suffix not in TABLE_SUFFIXES and opening not in "[{"):
            yield from _delimited_rows(file, path, check_header)
        elif opening == "[":
            yield from _array_rows(file, path)
        else:
            yield from _json_lines(file, path)


def _check_json(value: Any, text: str) -> None:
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


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"a record should be a JSON object with named fields, not a {type(value).__name__}")
    return value


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep their marks


def _json_lines(file: TextIO, path: Path) -> Iterator[Row | Rejected]:
    for number, line in enumerate(_lines(file, path), start=1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield where, _as_object(parse_json(line))
            except BadRow as error:
                yield Rejected(where, str(error))


def _array_rows(file: TextIO, path: Path) -> Iterator[Row | Rejected]:
    text = file.read(MAX_ARRAY_CHARS + 1)
    if len(text) > MAX_ARRAY_CHARS:
        raise UserError(f"{path}: a JSON array may hold {MAX_ARRAY_CHARS:,} characters. Use JSON Lines.")

    def skip_space(position: int) -> int:
        return WHITESPACE.match(text, position).end()  # type: ignore[union-attr]

    line, counted = 1, 0
    start = skip_space(skip_space(0) + 1)
    while not text.startswith("]", start):
        line, counted = line + text.count("\n", counted, start), start
        where = f"{path}, line {line}"
        try:
            value, end = DECODER.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{where}: {TOO_DEEP}.") from None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Correct it there.") from None
        if end - start > MAX_RECORD_CHARS:
            raise UserError(f"{where}: {TOO_LARGE}.")
        try:
            _check_json(_as_object(value), text[start:end])
            yield where, value
        except BadRow as error:
            yield Rejected(where, str(error))
        start = skip_space(end)
        if text.startswith(",", start):
            start = skip_space(start + 1)
        elif not text.startswith("]", start):
            raise UserError(f"{where}: a comma or ] should follow this record. Is the file cut off?")
    if skip_space(start + 1) < len(text):
        raise UserError(f"{path}: text follows the JSON array. Use one array, or one object on each line.")


def _find_header(lines: Iterator[str], path: Path, check_header: HeaderCheck) -> tuple[int, str, str]:
    """The number, delimiter and text of the first line with the expected names.

    Sniffing the dialect instead misreads silently.
    """
    likeliest: list[str] = []
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), start=1):
        for delimiter in "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if check_header(cells) is None:
                return number, delimiter, line
            if len(likeliest) < 2 and sum(map(bool, cells)) > len(likeliest):
                likeliest = cells
    raise UserError(f"{path} has no header in its first {MAX_TITLE_LINES} lines: {check_header(likeliest)}.")


def _delimited_rows(file: TextIO, path: Path, check_header: HeaderCheck) -> Iterator[Row | Rejected]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = _lines(file, path)
    header_line, delimiter, line = _find_header(lines, path, check_header)
    # A file typed as `a, b` shows it in its header; elsewhere a leading space is part of the text.
    spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
    names = [field_name(cell) for cell in header if cell.strip()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}: two columns are named {twice[0]!r}. Rename one.")

    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        where = f"{path}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{where}: {TOO_LARGE}.") from None
            # Not skippable: after a stray quote nobody knows where the next row starts.
            raise UserError(
                f'{where}: a quote is out of place ({error}). Enclose such a cell in " and double those in it.'
            ) from None
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) == len(header):
            yield where, dict(zip(header, cells, strict=True))
        else:
            counts = f"{len(cells)} cells under a header of {len(header)}"
            yield Rejected(
                where, f"{counts}; put quotes around a cell that holds {delimiter!r} or a line break"
            )


def _parquet_rows(path: Path) -> Iterator[Row | Rejected]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Buffered, or a whole row group is read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                where = f"{path}, row {number}"
                if len(str(row)) > MAX_RECORD_CHARS:
                    raise UserError(f"{where}: {TOO_LARGE}.")
                if any(value not in (None, "") for value in row.values()):
                    yield where, row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Export it again.") from None
