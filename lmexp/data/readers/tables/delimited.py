"""CSV and TSV files. The dialect follows from the header, since sniffing it misreads silently."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lmexp.checks import UserError
from lmexp.data.readers.files import suffix_of
from lmexp.data.readers.tables import cells
from lmexp.data.readers.tables.cells import MAX_TITLE_LINES, HeaderCheck, Note, Row
from lmexp.data.records import Rejected

NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
SWALLOWED_ROWS = "A quoted cell holds what look like further rows. If they are, remove the stray quote"


def delimited_rows(
    file: TextIO, path: Path, check_header: HeaderCheck, note: Note
) -> Iterator[Row | Rejected]:
    csv.field_size_limit(cells.MAX_RECORD_CHARS)
    header_line, delimiter, line = _find_header(cells.limited_lines(file, path), path, check_header)
    # A file typed as `a, b` shows it in its header; elsewhere a leading space is part of the text.
    spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
    cells.check_distinct(header, f"{path}, line {header_line}")
    delimiter = delimiter if len(header) > 1 else NO_DELIMITER

    def body() -> Iterator[str]:
        file.seek(0)
        return itertools.islice(cells.limited_lines(file, path), header_line, None)

    style: dict[str, Any] = {"delimiter": delimiter, "strict": True, "skipinitialspace": spaced}
    if delimiter in ("\t", NO_DELIMITER) and _quotes_are_text(body, style, len(header)):
        style["quoting"] = csv.QUOTE_NONE
        if len(header) == 1:
            note("Its quotes do not pair up as in CSV, so each line is a row and quotes are text", str(path))

    for where, row in _placed_rows(csv.reader(body(), **style), path, header_line):
        if not any(cell.strip() for cell in row) or row == header:
            continue
        if len(row) != len(header):
            fix = f"put quotes around a cell that holds {delimiter!r} or a line break"
            yield Rejected(where, f"{len(row)} cells under a header of {len(header)}; {fix}")
            continue
        if any("\n" in cell and _holds_rows(cell, delimiter, len(header)) for cell in row):
            note(SWALLOWED_ROWS, where)
        yield where, dict(zip(header, row, strict=True))


def _placed_rows(reader: Any, path: Path, header_line: int) -> Iterator[tuple[str, list[str]]]:
    where = f"{path}, line {header_line + 1}"
    try:
        for row in reader:
            yield where, row
            where = f"{path}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{where}: {cells.TOO_LARGE}.") from None
        # This cannot be skipped, since after a stray quote nobody knows where the next row starts.
        fix = 'Enclose such a cell in " and double those in it.'
        raise UserError(f"{where}: a quote is out of place ({error}). {fix}") from None


def _find_header(lines: Iterator[str], path: Path, check_header: HeaderCheck) -> tuple[int, str, str]:
    """The number, delimiter and text of the first line with the expected names."""
    tried = []
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), start=1):
        for delimiter in "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if check_header(names) is None:
                return number, delimiter, line
            tried.append(names)
    problem = check_header(cells.likeliest_header(tried))
    raise UserError(f"{path} has no header in its first {MAX_TITLE_LINES} lines: {problem}.")


def _quotes_are_text(body: Callable[[], Iterator[str]], style: dict[str, Any], columns: int) -> bool:
    """Many TSV files know no quoting. Each line of one is a whole row, and reading quotes would spoil that."""
    if any(line.strip() and line.count(style["delimiter"]) != columns - 1 for line in body()):
        return False
    try:
        return any(columns > 1 and "\n" in "".join(row) for row in csv.reader(body(), **style))
    except csv.Error:
        return True


def _holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    """Whether each further line has a row's delimiters, without the space that prose puts after one."""
    lines = cell.split("\n")[1:]
    return columns > 1 and all(
        line.count(delimiter) == columns - 1 and f"{delimiter} " not in line for line in lines
    )
