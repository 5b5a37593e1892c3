"""`data.exclude`: finding the documents that hold a question or a text which must not be trained on."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.checks import UserError
from lmexp.data.readers.fields import field_name, found_fields
from lmexp.data.readers.files import open_text, suffix_of
from lmexp.data.readers.tables import ARROW_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, convert_rows
from lmexp.data.readers.text import SEPARATOR
from lmexp.data.store.overlap import HashSet
from lmexp.kernels.cpu.words import run_hashes, word_hashes
from lmexp.tracking import console

RUN_WORDS = 12
FEWEST_WORDS = 3  # a shorter question occurs in all sorts of text
QUESTION_FIELDS = ("question", "questions", "query", "prompt", "instruction", "problem", "input", "text")
TURN_FIELDS = ("messages", "conversations", "conversation", "chosen")
ASKERS = ("user", "human")
SHARED_FIELDS = ("system", "developer", "tools")  # training conversations rightly have the same ones
JSON_START = re.compile(r'[\s\[]*\{\s*"')
LIST_MARKER = re.compile(r"^\s*(Q?\d+[.):]|Q:)\s+")

Excluded = tuple[str, bool]  # a text, and whether it is a question, which also counts if it is short


class ExcludedTexts:
    def __init__(self, files: list[Path]) -> None:
        hashes, widths, too_short = [], set(), 0
        for file in files:
            texts = [(word_hashes(text), is_question) for text, is_question in _read(file)]
            if not any(len(words) for words, _ in texts):
                raise UserError(f"data.exclude: {file} holds no text. Check the path.")
            for words, is_question in texts:
                width = min(len(words), RUN_WORDS)
                if width == RUN_WORDS or (is_question and width >= FEWEST_WORDS):
                    hashes.append(run_hashes(words, width))
                    widths.add(width)
                elif is_question and width:
                    too_short += 1
        if too_short:
            console.warn(
                f"data.exclude: {too_short} text(s) of under {FEWEST_WORDS} words are not looked for."
            )
        self.widths = sorted(widths)
        self.hashes = HashSet(np.concatenate(hashes)) if hashes else None

    def occur_in(self, text: str) -> bool:
        if self.hashes is None:
            return False
        words = word_hashes(text)
        return (
            len(self.hashes.places_in(np.concatenate([run_hashes(words, each) for each in self.widths]))) > 0
        )


def _read(file: Path) -> list[Excluded]:
    if suffix_of(file) not in TABLE_SUFFIXES:
        with open_text(file, "utf-8") as opened:
            whole = opened.read()
        if not JSON_START.match(whole):
            return _texts_of_plain_file(whole)
    # Only a known name tells a header from a title or from a first question. JSON and Parquet have no such doubt.
    has_header = suffix_of(file) in TABLE_SUFFIXES - {*JSON_SUFFIXES, *ARROW_SUFFIXES}
    check = _check_header if has_header else lambda names: None
    rows = convert_rows(file, "utf-8", check, lambda row, where: _texts_of_row(row))
    return [text for row in rows for text in row]


def _texts_of_plain_file(whole: str) -> list[Excluded]:
    if SEPARATOR in whole:
        return [(document, True) for document in whole.split(SEPARATOR)]
    return [(whole, False), *((LIST_MARKER.sub("", line), True) for line in whole.splitlines())]


def _check_header(names: list[str]) -> str | None:
    if set(names) & {*QUESTION_FIELDS, *TURN_FIELDS}:
        return None
    return f"data.exclude needs a column named question, prompt, text or messages, but {found_fields(names)}"


def _texts_of_row(row: dict[str, Any]) -> list[Excluded]:
    """Every text at any depth, so that passages and worked answers are excluded too."""
    fields = {name: value for name, value in row.items() if name not in SHARED_FIELDS}
    texts = [text for name, value in fields.items() for text in _texts_in(value, name in QUESTION_FIELDS)]
    if texts and not any(is_question for _, is_question in texts):
        # The question has a name of the benchmark's own, or lies deeper. The longest text stands for it.
        texts.append((max((text for text, _ in texts), key=len), True))
    return texts


def _texts_in(value: Any, is_question: bool) -> Iterator[Excluded]:
    if isinstance(value, str):
        yield value, is_question
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, is_question)
    elif isinstance(value, dict):
        fields = {field_name(name): item for name, item in value.items()}
        role = str(fields.get("role") or fields.get("from")).casefold()
        if role not in SHARED_FIELDS:
            for name, item in fields.items():
                yield from _texts_in(item, role in ASKERS and name in ("content", "value"))
