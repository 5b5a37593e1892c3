"""`data.filters`: functions from a document's text to whether it stays, or to new text."""

import pkgutil
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from lmexp.checks import UserError, first_line, suggestion
from lmexp.data.records import Record
from lmexp.runtime.writing import UNSPACED_SCRIPTS

Filter = Callable[[str], Any]

# The thresholds are FineWeb's.
FEWEST_WORDS, MOST_WORDS = 50, 100_000
MOST_REPEATED_LINES, MOST_OF_ONE_PAIR = 0.3, 0.2
SHORTEST_MEAN_WORD, LONGEST_MEAN_WORD = 3, 10
FEWEST_WITH_A_LETTER = 0.8

UNSPACED = "".join(f"{chr(first)}-{chr(last)}" for first, last in UNSPACED_SCRIPTS)
# A character of a script without spaces; a word, with any marks inside it; a mark or a rule of them.
TOKEN = re.compile(rf"[{UNSPACED}]|\w+(?:[^\w\s,/:=<>\-{UNSPACED}]+\w+)*|-+|\.+|~+|\^+|\S")
LETTER, LETTER_OR_DIGIT = re.compile(r"[^\W\d_]"), re.compile(r"[^\W_]")


def length(text: str) -> bool:
    return FEWEST_WORDS <= _words(text).total() <= MOST_WORDS


def repetition(text: str) -> bool:
    lines = [line for line in text.split("\n") if line]
    if len(lines) - len(set(lines)) > MOST_REPEATED_LINES * len(lines):
        return False
    for (first, second), count in Counter(pairwise(_tokens(text))).most_common(1):
        # A pair that occurs once is no repetition, however short the text is.
        if count > 1 and count * len(f"{first} {second}") > MOST_OF_ONE_PAIR * len(text):
            return False
    return True


def prose(text: str) -> bool:
    """Punctuation counts among the words that lack a letter, and not towards the mean length."""
    words = _words(text)
    mean_length = sum(len(word) * count for word, count in words.items()) / max(words.total(), 1)
    with_a_letter = sum(count for word, count in words.items() if LETTER.search(word))
    has_letters = with_a_letter >= FEWEST_WITH_A_LETTER * len(_tokens(text))
    return SHORTEST_MEAN_WORD <= mean_length <= LONGEST_MEAN_WORD and has_letters


@lru_cache(maxsize=1)  # the filters get the same text one after another
def _tokens(text: str) -> list[str]:
    return TOKEN.findall(text)


@lru_cache(maxsize=1)
def _words(text: str) -> Counter[str]:
    counts = Counter(_tokens(text))
    return Counter({token: count for token, count in counts.items() if LETTER_OR_DIGIT.search(token)})


BUILT_IN: dict[str, Filter] = {"length": length, "repetition": repetition, "prose": prose}


def load_filter(name: str, key: str) -> Filter:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not re.search("[.:]", name):
        raise UserError(
            f"{key}: there is no filter {name}.{suggestion(name, list(BUILT_IN))} "
            f"Choose from {', '.join(BUILT_IN)}, or name your own as module.function."
        )
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}: {name} cannot be imported ({error}). Write module.function.") from None
    if not callable(function):
        raise UserError(f"{key}: {name} should be a function from a text to True, False or new text.")
    return function


def apply_filter(name: str, function: Filter, record: Record) -> Record | None:
    """The record as the filter leaves it, which is the same object if it is unchanged, or None if it goes."""

    def call(text: str) -> str | bool:
        try:
            answer = function(text)
        except Exception as error:
            reason = f"{type(error).__name__} ({first_line(error)})"
            raise UserError(f"{record.where}: the filter {name} raised {reason}. Mend it.") from None
        if not isinstance(answer, str | bool | np.bool_):
            kind = type(answer).__name__
            raise UserError(f"{record.where}: the filter {name} gave {kind}. Return True, False or new text.")
        return answer if isinstance(answer, str) else bool(answer)

    def rewrite_turn(content: str) -> str:
        answer = call(content) if content else content
        return answer if isinstance(answer, str) else content

    text = record.whole_text()
    answer = call(text)
    if answer is True or answer == text:
        return record
    if answer is False or not answer.strip():
        return None
    # New text for a whole conversation cannot be divided into turns again, so each is given to the filter alone.
    return (
        record.rewritten(lambda _: str(answer))
        if isinstance(record.content, str)
        else record.rewritten(rewrite_turn)
    )
