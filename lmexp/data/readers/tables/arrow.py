"""Parquet and Arrow files, also as the datasets library writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from lmexp.checks import UserError
from lmexp.data.readers.files import open_bytes, suffix_of
from lmexp.data.readers.tables import cells
from lmexp.data.readers.tables.cells import Row
from lmexp.data.records import BadRow, Rejected

BATCH_ROWS = 256
FILE_MAGIC = b"ARROW1"  # Arrow's other form is a stream


def arrow_rows(path: Path) -> Iterator[Row | Rejected]:
    number = 0
    try:
        for batch in _batches(path):
            nested = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
            is_large = batch.nbytes > cells.MAX_RECORD_CHARS
            for row in batch.to_pylist():
                number += 1
                where = f"{path}, row {number}"
                if is_large and len(str(row)) > cells.MAX_RECORD_CHARS:
                    raise UserError(f"{where}: {cells.TOO_LARGE}.")
                try:
                    row |= {field.name: _as_written(row[field.name], field.type) for field in nested}
                except BadRow as error:
                    yield Rejected(where, str(error))
                    continue
                if any(value not in (None, "") for value in row.values()):
                    yield where, row
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if suffix_of(path) == ".parquet" else "Arrow"
        raise UserError(f"{path} cannot be read as {kind} ({error}). Export it again.") from None


def _batches(path: Path) -> Iterator[Any]:
    with open_bytes(path) as file:
        if suffix_of(path) == ".parquet":
            # Buffered, or a whole row group is read at once.
            opened = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from opened.iter_batches(batch_size=BATCH_ROWS, use_threads=False)
            return
        is_stream = file.read(len(FILE_MAGIC)) != FILE_MAGIC
        file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_written(value: Any, kind: Any) -> Any:
    """Without the null keys that a struct has for the sake of other rows, and with JSON values decoded."""
    if value is None:
        return None
    if _is_json(kind):
        return cells.parse_json(value)
    if pyarrow.types.is_struct(kind):
        return {
            key: _as_written(entry, kind.field(key).type) for key, entry in value.items() if entry is not None
        }
    if pyarrow.types.is_map(kind):
        return {key: _as_written(entry, kind.item_type) for key, entry in value}
    return [_as_written(entry, kind.value_type) for entry in value] if isinstance(value, list) else value
