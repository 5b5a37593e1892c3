"""Multiple-choice questions from a table."""

import itertools
import re
import string
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.checks import UserError
from lmexp.data.readers.file_source import found_fields
from lmexp.data.readers.tables import convert_rows
from lmexp.data.readers.tables.cells import cell_text, field_name, parse_cell
from lmexp.data.records import BadRow
from lmexp.tracking import console

FIELDS = {
    "question": ("question", "query", "prompt"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answerkey", "label", "gold"),
    "context": ("context", "passage", "article"),
}
CHOICE_COLUMN = re.compile(r"(?:(?:choice|option)[ _]?)?([a-z])|(?:choice|option)[ _]?(\d+)")
ENOUGH_TO_MISS_ZERO = 20  # so many answers by index, and none is 0: they may count from 1


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int
    passage: str = ""  # that the question is about


@dataclass
class _Row:
    where: str
    text: str
    passage: str
    choices: list[str]
    spelled: str  # the answer
    readings: dict[str, int]  # the choice that it names, as an index, a letter or a text
    typed_as: str | None  # which reading its type speaks for, in a format that has types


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
    # "2" can be an index or a choice's text. What fits every row of the file tells which.
    fitting = set.intersection(*(set(row.readings) for row in rows))
    questions = [Question(row.text, row.choices, _answer(row, fitting), row.passage) for row in rows]
    if fitting == {"index"} and len(rows) >= ENOUGH_TO_MISS_ZERO and all(each.answer for each in questions):
        console.warn(f"{file}: no answer is 0. If they count from 1, write letters instead.")
    return questions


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
    places = {match[1] or int(match[2]): match[0] for match in map(CHOICE_COLUMN.fullmatch, found) if match}
    for labels in string.ascii_lowercase, range(len(found)), range(1, len(found)):
        if columns := {
            str(label): places[label] for label in itertools.takewhile(places.__contains__, labels)
        }:
            return columns
    return {}


def _read_row(fields: dict[str, Any], where: str, names: dict[str, tuple[str, ...]]) -> _Row:
    values = {
        part: next((fields[name] for name in known if name in fields), None) for part, known in names.items()
    }
    text = cell_text(values["question"], "question").strip()
    if not text:
        raise BadRow("the question is empty")
    passage = cell_text(values["context"], "context").strip()
    columns = {label: fields[name] for label, name in _choice_columns(list(fields)).items()}
    labels, choices = _choices(values["choices"], columns)
    spelled = cell_text(values["answer"], "answer").strip()
    readings = _readings(spelled, choices, labels)
    typed_as = "text" if isinstance(values["answer"], str) else "index"
    has_types = isinstance(values["choices"], list) and all(
        isinstance(each, str) for each in values["choices"]
    )
    return _Row(where, text, passage, choices, spelled, readings, typed_as if has_types else None)


def _choices(value: Any, columns: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Their own labels, if they have any, and their texts."""
    if value is None:
        value = {label: cell_text(cell, "choice") for label, cell in columns.items()}
        while value and not [*value.values()][-1].strip():
            value.popitem()
    elif isinstance(value, str):
        try:
            value = parse_cell(value)
        except BadRow:
            value = None
        # NumPy writes ['a' 'b'], which Python reads as one text.
        if isinstance(value, list) and len(value) == 1:
            value = None
    labels: Any = []
    if isinstance(value, dict):  # {"text": […], "label": […]} as in ARC, or {"A": …, "B": …}
        labels, value = (
            (value.get("label") or [], value["text"])
            if "text" in value
            else (list(value), list(value.values()))
        )
    are_lists = isinstance(value, list) and isinstance(labels, list)
    if not are_lists or len(value) < 2 or len(labels) not in (0, len(value)):
        raise BadRow(
            'choices should be a list of two or more, as in ["yes", "no"], or columns named A, B and so on'
        )
    choices = [cell_text(choice, "choice").strip() for choice in value]
    if not all(choices):
        raise BadRow("a choice is empty")
    return [str(label).casefold() for label in labels], choices


def _readings(spelled: str, choices: list[str], labels: list[str]) -> dict[str, int]:
    label = spelled.removesuffix(".0").strip("().").casefold()
    letters, indices = list(string.ascii_lowercase[: len(choices)]), list(map(str, range(len(choices))))
    has_own_numbers = any(map(str.isdecimal, labels))
    folded = spelled.casefold(), [each.casefold() for each in choices]
    spellings = {
        "index": (label, [] if has_own_numbers else indices),
        "letter": (label, labels if label in labels else letters),
        "text": (spelled, choices) if spelled in choices else folded,
    }
    readings = {kind: known.index(given) for kind, (given, known) in spellings.items() if given in known}
    if not readings:
        raise BadRow(
            f"the answer {spelled[:40]!r} is none of the {len(choices)} choices. "
            "Give an index from 0, a letter, or the choice's text"
        )
    return readings


def _answer(row: _Row, fitting: set[str]) -> int:
    readings = {kind: row.readings[kind] for kind in sorted(fitting or row.readings)}
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if row.typed_as in readings and "letter" not in readings:
        return readings[row.typed_as]
    fix = "an index from 0" if row.spelled.isalpha() else "a letter"
    raise UserError(
        f"{row.where}: the answer {row.spelled[:40]!r} names one choice as {' and another as '.join(readings)}. "
        f"Give each answer as {fix}."
    )
