"""`data.filters`: functions from a document's text to whether it stays, or to new text."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lmexp.checks import UserError, first_line, suggestion
from lmexp.data.records import Record
from lmexp.tracking.user_code import import_function

Filter = Callable[[str], Any]
BUILT_IN = ("length", "repetition", "prose")


def load_filter(name: str, key: str) -> Filter:
    if name in BUILT_IN:
        from lmexp.data.cleaning import built_in  # and with it numba

        return getattr(built_in, name)
    if not re.search("[.:]", name):
        raise UserError(
            f"{key}: there is no filter {name}.{suggestion(name, list(BUILT_IN))} "
            f"Choose from {', '.join(BUILT_IN)}, or name your own as module.function."
        )
    return import_function(name, key, BUILT_IN)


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

    emptied_turns = []

    def rewrite_turn(content: str) -> str:
        answer = call(content) if content else content
        if not isinstance(answer, str):
            return content
        if content.strip() and not answer.strip():
            emptied_turns.append(content)
        return answer

    text = record.whole_text()
    answer = call(text)
    if answer is True or answer == text:
        return record
    if answer is False or not answer.strip():
        return None
    if isinstance(record.content, str):
        return record.rewritten(lambda _: str(answer))
    # New text for a whole conversation cannot be divided into turns again, so each is given to the filter alone.
    rewritten = record.rewritten(rewrite_turn)
    return None if emptied_turns else rewritten
