"""A task's prompts. A file has one on each line of a text, or in the prompt column of a table."""

import os
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.data.chat.source import PARTS
from lmexp.data.readers.fields import first_filled, found_fields
from lmexp.data.readers.files import open_text, suffix_of
from lmexp.data.readers.tables import TABLE_SUFFIXES, convert_rows
from lmexp.data.readers.tables.cells import cell_text

PROMPT_FIELDS = (*PARTS["prompt"], "text")


def check_system(system: str | None, chat: bool) -> None:
    if system and not chat:
        raise UserError("task.system is a turn of a conversation. Add task.chat=true, or drop it.")


def read_prompts(path: str, encoding: str | None) -> list[str]:
    file, encoding = Path(path).expanduser(), encoding or "utf-8"
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises if this is a long prompt)
        raise UserError(
            f"task.prompts: there is no file {path[:80]}. For a prompt itself, write 'task.prompts=[\"…\"]'."
        )
    if suffix_of(file) in TABLE_SUFFIXES:
        prompts = convert_rows(file, encoding, _check_fields, _prompt_of)
    else:
        with open_text(file, encoding) as lines:
            prompts = [line.rstrip("\n") for line in lines]
    if prompts := [prompt for prompt in prompts if prompt.strip()]:
        return prompts
    raise UserError(f"task.prompts: {path} holds no prompt.")


def _check_fields(names: list[str]) -> str | None:
    if any(name in PROMPT_FIELDS for name in names):
        return None
    return f"a prompt goes in a field named {' or '.join(PROMPT_FIELDS)}, but {found_fields(names)}"


def _prompt_of(fields: dict[str, Any], where: str) -> str:
    parts = [first_filled(fields, PROMPT_FIELDS), *(fields.get(name) for name in PARTS["context"])]
    return "\n\n".join(filter(None, (cell_text(part, "prompt") for part in parts)))
