"""paper/: the charts as SVG and PDF, and the tables as CSV and LaTeX. Users' names stay text in each."""

import csv
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lmexp.comparison.findings import Table
from lmexp.runtime.files import discard, staged
from lmexp.tracking.console import cell, printable

FORMULA = re.compile(r"\s*[=+@-]")  # how a spreadsheet knows one
NUMBERS = re.compile(r"-?[\d.,e-]+( to -?[\d.,e-]+)?")
LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its arguments
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ",
}  # fmt: skip


def write_paper(folder: Path, figures: dict[str, Figure], tables: dict[str, Table]) -> None:
    with staged(folder) as stage:
        for name, figure in figures.items():
            figure.savefig(stage / f"{name}.svg", metadata={"Date": None})
            figure.savefig(stage / f"{name}.pdf", metadata={"CreationDate": None})
        for name, table in tables.items():
            if table.rows:
                _write_csv(table, stage / f"{name}.csv")
                (stage / f"{name}.tex").write_text(_latex(table), encoding="utf-8")


def remove_paper(folder: Path) -> None:
    """Those files of an earlier launch would show a verdict that no longer holds."""
    if folder.exists():
        discard(folder)


def _write_csv(table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_csv_cell, row) for row in (table.columns, *table.rows))


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_formula = FORMULA.match(value) and not NUMBERS.fullmatch(value)
    return ("'" if is_formula else "") + printable(value)


def _latex(table: Table) -> str:
    """A tabular that needs no package."""

    def line(row: Any) -> str:
        return " & ".join(_latex_text(cell(value)) for value in row) + r" \\"

    is_text = (any(isinstance(value, str) for value in column) for column in zip(*table.rows, strict=True))
    alignment = "".join("l" if text else "r" for text in is_text)
    rule = r"\hline"
    lines = [
        f"% {_latex_text(table.title)}",
        rf"\begin{{tabular}}{{{alignment}}}",
        rule,
        line(table.columns),
        rule,
    ]
    return "\n".join([*lines, *map(line, table.rows), rule, r"\end{tabular}", ""])


def _latex_text(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in printable(text))
