"""A task's prompts. A file has one on each line of a text, or in each row of a table."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.data.chat.source import PARTS, history_turns, template_args_of
from lmexp.data.chat.turns import is_turn, read_turns
from lmexp.data.readers.fields import Fields, first_filled, found_fields, is_filled
from lmexp.data.readers.files import open_text, suffix_of
from lmexp.data.readers.tables import TABLE_SUFFIXES, convert_rows
from lmexp.data.readers.tables.cells import cell_text
from lmexp.data.records import BadRow, Turn, message_of
from lmexp.tracking import console

PROMPT_FIELDS = (*PARTS["prompt"], "text")
ANSWER_FIELDS = ("reference", *PARTS["completion"])


@dataclass(frozen=True)
class Prompt:
    text: str  # of a conversation, its last turn
    messages: list[dict[str, Any]] | None = None
    system: str | None = None
    reference: Any = None  # the row's own answer
    columns: dict[str, Any] = field(default_factory=dict)  # as the file has them
    where: str = "task.prompts"
    template_args: dict[str, Any] | None = None  # of this row, such as its tools

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.messages)


def check_system(system: str | None, chat: bool) -> None:
    if system and not chat:
        raise UserError("task.system is a turn of a conversation. Add task.chat=true, or drop it.")


def read_prompts(path: str, encoding: str | None) -> list[Prompt]:
    file, encoding = Path(path).expanduser(), encoding or "utf-8"
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises if this is a long prompt)
        raise UserError(
            f"task.prompts: there is no file {path[:80]}. For a prompt itself, write 'task.prompts=[\"…\"]'."
        )
    if suffix_of(file) in TABLE_SUFFIXES:
        prompts = convert_rows(file, encoding, _check_fields, _prompt_of)
        if empty := [prompt for prompt in prompts if prompt.is_empty]:
            console.note(f"Left out {len(empty):,} row(s), first {empty[0].where}: empty prompt.")
    else:
        with open_text(file, encoding) as lines:
            prompts = [
                Prompt(line.rstrip("\n"), where=f"{file}, line {n}") for n, line in enumerate(lines, 1)
            ]
    if prompts := [prompt for prompt in prompts if not prompt.is_empty]:
        return prompts
    raise UserError(f"task.prompts: {path} holds no prompt.")


def _check_fields(names: list[str]) -> str | None:
    if any(name in (*PROMPT_FIELDS, *PARTS["messages"]) for name in names):
        return None
    return f"a prompt goes in a field named {' or '.join(PROMPT_FIELDS)}, but {found_fields(names)}"


def _prompt_of(fields: Fields, where: str) -> Prompt:
    asked, reference = first_filled(fields, PROMPT_FIELDS), first_filled(fields, ANSWER_FIELDS)
    system = cell_text(first_filled(fields, PARTS["system"]), "system") or None
    conversation = (
        asked if isinstance(asked, list) else None if asked else first_filled(fields, PARTS["messages"])
    )
    if isinstance(reference, list) and isinstance(reference[-1], dict) and is_turn(list(reference[-1])):
        reference = read_turns(reference, {})[-1].content
    if is_filled(conversation):
        turns = read_turns(conversation, {})
    else:
        parts = [asked, *(fields.get(name) for name in PARTS["context"])]
        text = "\n\n".join(filter(None, (cell_text(part, "prompt") for part in parts)))
        turns = [*history_turns(fields.get("history")), Turn("user", text)]
    if turns and turns[-1].role == "assistant":
        reference = turns.pop().content
    if not turns:
        raise BadRow("the conversation has nothing to answer")
    messages = list(map(message_of, turns)) if is_filled(conversation) or len(turns) > 1 else None
    return Prompt(
        turns[-1].content, messages, system, reference, fields.as_given, where, template_args_of(fields)
    )
