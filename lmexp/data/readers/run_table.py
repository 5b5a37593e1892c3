"""A table of finished runs, for task=scaling."""

import math
from pathlib import Path
from typing import NamedTuple

from lmexp.checks import UserError
from lmexp.data.readers.fields import Fields, found_fields
from lmexp.data.readers.tables import convert_rows
from lmexp.data.readers.tables.cells import cell_text
from lmexp.data.records import BadRow

NUMBERS = ("parameters", "tokens", "loss")
UNNAMED = "all"
MOST_ROWS = 2000


class RunRow(NamedTuple):
    name: str
    seed: str
    parameters: float
    tokens: float
    loss: float


def read_run_table(file: Path) -> list[RunRow]:
    rows = convert_rows(file, "utf-8", _check_fields, _row)
    if not rows:
        raise UserError(f"task.runs: {file} has no rows. Give it one for each finished run.")
    if len(rows) > MOST_ROWS:
        raise UserError(
            f"task.runs: {file} has {len(rows):,} rows, and the limit is {MOST_ROWS:,}. "
            "Give one for each finished run, and none for the points along its curve."
        )
    *above, last = rows
    sums = sum(row.parameters for row in above), sum(row.tokens for row in above)
    if len(above) > 2 and all(map(math.isclose, sums, (last.parameters, last.tokens))):
        raise UserError(f"task.runs: the last row of {file} is the sum of the others, and no run. Delete it.")
    return rows


def _check_fields(names: list[str]) -> str | None:
    if set(NUMBERS) <= set(names):
        return None
    return f"a table of runs needs the columns parameters, tokens and loss, but {found_fields(names)}"


def _row(fields: Fields, where: str) -> RunRow:
    name, seed = (cell_text(fields.get(key), key).strip() for key in ("name", "seed"))
    if "name" in fields and not name:
        raise BadRow("its name is empty; give each row one, or drop that column")
    parameters, tokens, loss = (_number(fields, key) for key in NUMBERS)
    if min(parameters, tokens) < 1000:
        raise BadRow("parameters and tokens are counts of at least 1000; write 411 million as 411e6")
    return RunRow(name or UNNAMED, seed, parameters, tokens, loss)


def _number(fields: Fields, key: str) -> float:
    text = cell_text(fields[key], key).strip()
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise BadRow(
            f"{key} is {text[:40]!r}; write a positive number with a decimal point, and no unit or commas, "
            "as in 2.75 or 1.4e9"
        )
    return number
