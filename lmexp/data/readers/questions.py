"""Multiple-choice questions from a table."""

import itertools
import re
import string
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.checks import UserError
from lmexp.data.readers.fields import Fields, field_name, first_filled, found_fields, is_filled, quoted
from lmexp.data.readers.tables import convert_rows
from lmexp.data.readers.tables.cells import cell_text, parse_cell
from lmexp.data.records import BadRow
from lmexp.tracking import console

FIELDS = {
    "question": ("question", "query", "prompt"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answerkey", "label", "gold"),
    "context": ("context", "passage", "article"),
}
CHOICE_COLUMN = re.compile(r"(?:(?:choice|option)[\s_-]*)?([a-z])|(?:choice|option)[\s_-]*(\d+)")
ENOUGH_TO_MISS_ZERO = 20  # with so many answers by index and none of them 0, they may count from 1
BAD_CHOICES = 'choices should be a list of two or more, as in ["yes", "no"], or columns named A, B and so on'


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int
    passage: str = ""  # that the question is about


class _Row(NamedTuple):
    where: str
    text: str
    passage: str
    choices: list[str]
    labels: list[str]  # the file's own for the choices, if it has any
    answer: str  # as the file spells it
    readings: dict[str, int]  # the choice that the answer names, as an index, a letter or a text
    is_quoted: bool  # the answer and the choices are JSON strings, so a number in quotes is a text
    unread: list[str]


def read_questions(
    file: Path, encoding: str = "utf-8", mapped: dict[str, str] | None = None
) -> list[Question]:
    """`mapped` has the user's names for the fields."""
    own = {field_name(ours): (field_name(theirs),) for ours, theirs in (mapped or {}).items()}
    if unknown := own.keys() - FIELDS.keys():
        raise UserError(f"data.fields: {min(unknown)!r} is not one of {', '.join(FIELDS)}.")
    names = FIELDS | own
    rows = convert_rows(file, encoding, partial(_problem, names=names), partial(_read_row, names=names))
    if not rows:
        raise UserError(f"{file} holds no question.")
    if unread := dict.fromkeys(name for row in rows for name in row.unread):
        console.warn(f"{file}: these fields are not read: {quoted(unread)}. Name choices A, B, C and so on.")
    # "2" can be an index or a choice's text. What fits every row of the file tells which.
    fitting = set.intersection(*(set(row.readings) for row in rows))
    _check_counted_from_zero([row for row in rows if (fitting or set(row.readings)) == {"index"}], file)
    return [Question(row.text, row.choices, _answer(row, fitting), row.passage) for row in rows]


def _problem(found: list[str], names: dict[str, tuple[str, ...]]) -> str | None:
    present = {part for part, known in names.items() if set(known) & set(found)}
    if {"question", "answer"} <= present and ("choices" in present or len(_choice_columns(found)) > 1):
        return None
    return (
        f"a row needs question, choices and answer, but {found_fields(found)}. "
        "Rename yours, or give task=benchmark 'data.fields={question: NAME, choices: NAME, answer: NAME}'"
    )


def _choice_columns(found: list[str]) -> dict[str, str]:
    """A column for each choice, as in A, B, C or option 1, option 2, by its label."""
    columns = {match[1] or int(match[2]): match[0] for match in map(CHOICE_COLUMN.fullmatch, found) if match}
    for series in string.ascii_lowercase, range(len(found)), range(1, len(found)):
        if labels := list(itertools.takewhile(lambda label: label in columns, series)):
            return {str(label): columns[label] for label in labels}
    return {}


def _read_row(fields: Fields, where: str, names: dict[str, tuple[str, ...]]) -> _Row:
    values = {part: first_filled(fields, known) for part, known in names.items()}
    text, passage, answer = (
        cell_text(values[part], part).strip() for part in ("question", "context", "answer")
    )
    if not text:
        raise BadRow("the question is empty")
    given = values["choices"]
    labels, choices = _choices(_from_columns(fields) if given is None else given)
    is_quoted = isinstance(given, list) and all(isinstance(each, str) for each in (*given, values["answer"]))
    readings = _readings(answer, choices, labels)
    return _Row(where, text, passage, choices, labels, answer, readings, is_quoted, fields.unread())


def _from_columns(fields: Fields) -> dict[str, Any]:
    """A question with fewer choices than the table leaves its last columns empty."""
    cells = [(label, fields[name]) for label, name in _choice_columns(list(fields)).items()]
    while cells and not is_filled(cells[-1][1]):
        cells.pop()
    return dict(cells)


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """Their own labels, if they have any, and their texts."""
    if isinstance(value, str):
        try:
            value = parse_cell(value)
        except BadRow:
            raise BadRow(BAD_CHOICES) from None
    labels: Any = []
    if isinstance(value, dict) and "text" in value:  # as in ARC
        labels, value = value.get("label") or [], value["text"]
    elif isinstance(value, dict):
        labels, value = list(value), list(value.values())
    are_lists = isinstance(value, list) and isinstance(labels, list)
    if not are_lists or len(value) < 2 or len(labels) not in (0, len(value)):
        raise BadRow(BAD_CHOICES)
    choices = [cell_text(choice, "choice").strip() for choice in value]
    if not all(choices):
        raise BadRow("a choice is empty")
    return [str(label).casefold() for label in labels], choices


def _readings(answer: str, choices: list[str], labels: list[str]) -> dict[str, int]:
    label = answer.removesuffix(".0").strip("().").casefold()
    letters = list(string.ascii_lowercase[: len(choices)])
    has_own_numbers = any(map(str.isdecimal, labels))
    spellings = {
        "index": (label, [] if has_own_numbers else [str(index) for index in range(len(choices))]),
        "letter": (label, labels if label in labels else letters),
        "text": (answer, choices),
    }
    if answer not in choices:
        spellings["text"] = answer.casefold(), [choice.casefold() for choice in choices]
    readings = {kind: known.index(given) for kind, (given, known) in spellings.items() if given in known}
    if not readings:
        raise BadRow(
            f"the answer {answer[:40]!r} is none of the {len(choices)} choices. "
            "Give an index from 0, a letter, or the choice's text"
        )
    return readings


def _check_counted_from_zero(rows: list[_Row], file: Path) -> None:
    """A list is indexed from 0, but people number the columns A, B, C from 1 just as often."""
    if any(row.readings["index"] == 0 for row in rows):
        return
    if row := next((row for row in rows if row.labels), None):
        raise UserError(
            f"{row.where}: the answer {row.answer!r} is ambiguous, since no answer is 0 and the choices "
            "could count from 0 or from 1. Give each answer as a letter."
        )
    if len(rows) >= ENOUGH_TO_MISS_ZERO:
        console.warn(f"{file}: no answer is 0. If they count from 1, write letters instead.")


def _answer(row: _Row, fitting: set[str]) -> int:
    readings = {kind: row.readings[kind] for kind in sorted(fitting or row.readings)}
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if row.is_quoted and "letter" not in readings:
        return readings["text"]
    fix = "an index from 0" if row.answer.isalpha() else "a letter"
    raise UserError(
        f"{row.where}: the answer {row.answer[:40]!r} names one choice as {' and another as '.join(readings)}. "
        f"Give each answer as {fix}."
    )
