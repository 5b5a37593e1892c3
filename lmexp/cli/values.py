"""Python values in the grammar of Hydra's overrides."""

import os
import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString


def spell(value: Any) -> str:
    """Text stays text: it is quoted, and never interpolated."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spell, value)) + "]"
    if isinstance(value, str | os.PathLike):
        literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
        return QuotedString(literal, Quote.double).with_quotes()
    return "null" if value is None else str(value)
