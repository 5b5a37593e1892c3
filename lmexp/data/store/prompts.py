"""A token store of prompts, for tasks in which the model writes the answers.

A document is a prompt, followed by the row's own answer as its supervised tokens. So it is split, cleaned, mixed
and sampled as a conversation is. What a reward may need besides is in a file with one line for each document.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lmexp.data.chat.messages import Message
from lmexp.data.records import BadRow, Record, Rejected, Turn, message_of, with_system
from lmexp.data.store.corpus import Corpus, rows_file
from lmexp.data.store.encode import ChatEncoder, Placed
from lmexp.runtime.files import digest


@dataclass(slots=True)
class PromptRecord(Record):
    """The last turn of `content` is the row's own answer, which may be empty."""

    columns: dict[str, Any] = field(default_factory=dict)  # as the file has them
    is_text: bool = False  # whether the file has the prompt as a text, and not as a list of turns


class PromptRow(NamedTuple):
    prompt: str | list[Message]  # in the form that the file has it in
    reference: str
    columns: dict[str, Any]
    where: str

    @property
    def question(self) -> str:
        """The text of the prompt's last turn."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


class PromptEncoder(ChatEncoder):
    """A model without a chat template gets the turns as one text, which it continues."""

    def write_group(self, group: list[Placed]) -> None:
        for split, record in group:
            try:
                self._add_prompt(split, record)
            except BadRow as error:
                self.reject(split, Rejected(record.where, str(error)))

    def _add_prompt(self, split: str, record: Record) -> None:
        assert isinstance(record.content, list), "a source of kind chat yields lists of turns"
        turns = with_system(record.content, self.system)
        reference = turns[-1].content if turns[-1].role == "assistant" else ""
        asked = turns[:-1] if turns[-1].role == "assistant" else turns
        prompt, end = self._encode(asked, record)
        answer = [*self.tokenizer.backend.encode(reference, add_special_tokens=False).ids, end]
        tokens = np.array(prompt + answer)
        is_text = isinstance(record, PromptRecord) and record.is_text
        row = PromptRow(
            asked[-1].content if is_text else list(map(message_of, asked)),
            reference,
            record.columns if isinstance(record, PromptRecord) else {},
            record.where,
        )
        if self.writer.add(split, tokens, np.arange(len(tokens)) >= len(prompt), record.domain, record.where):
            self.writer.add_row(split, row._asdict())

    def _encode(self, asked: list[Turn], record: Record) -> tuple[list[int], int]:
        """The prompt's tokens, and the token that ends an answer."""
        if not self.tokenizer.chat_template:
            text = "\n\n".join(turn.content for turn in asked)
            return self.tokenizer.encode(text), self.tokenizer.end_id
        self._note_unread(asked, record)
        template = self.tokenizer.template
        text = template.render_prompt(list(map(message_of, asked)), record.template_args)
        return template.encode([text])[0], template.end_of_turn_id


class PromptRows:
    """The rows of one split. Each has every column that any row of the store has, as None where it lacks one."""

    def __init__(self, corpus: Corpus, split: str) -> None:
        self._lines = rows_file(corpus.folder, split).read_bytes().splitlines()
        self._offsets = getattr(corpus, split).offsets
        self._empty = dict.fromkeys(corpus.metadata["columns"])

    def at(self, origin: int) -> PromptRow:
        """Of the document that starts at this offset."""
        row = PromptRow(**json.loads(self._lines[self._offsets.searchsorted(origin)]))
        return row._replace(columns=self._empty | row.columns)

    def fingerprint(self, origins: list[int]) -> str:
        """Of these rows' content, wherever their files are."""
        return digest([self.at(origin)._replace(where="") for origin in origins])
