"""xlsx workbooks: every visible sheet that has the expected header."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from lmexp.checks import UserError
from lmexp.data.readers.files import check_expansion
from lmexp.data.readers.tables import cells
from lmexp.data.readers.tables.cells import MAX_TITLE_LINES, HeaderCheck, Note, Row


def workbook_rows(path: Path, check_header: HeaderCheck, note: Note) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # of styles and other things that are not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield from _sheets(book, path, check_header, note)
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None


def _sheets(book: Any, path: Path, check_header: HeaderCheck, note: Note) -> Iterator[Row]:
    tried = []
    has_header = False
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows, place = _filled_rows(sheet), f"{path}, sheet {sheet.title}"
        header: list[str] = []
        for number, header in itertools.islice(rows, MAX_TITLE_LINES):
            if check_header(header) is None:
                cells.check_distinct(header, f"{place}, row {number}")
                break
            tried.append(header)
        else:
            if header:  # an empty sheet needs no warning
                note("A sheet without the expected header is left out", place)
            continue
        has_header = True
        for number, texts in rows:
            if texts != header:
                yield f"{place}, row {number}", dict(itertools.zip_longest(header, texts, fillvalue=""))
    if not has_header:
        raise UserError(f"{path} has no header in any sheet: {check_header(cells.likeliest_header(tried))}.")


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs record a wrong size, and rows beyond it would be lost
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        texts = [_text(value) for value in values]
        if any(text.strip() for text in texts):
            yield number, texts


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # as the spreadsheet shows it
    return unescape(cells.cell_text(value, "a cell")).replace("\r\n", "\n")
