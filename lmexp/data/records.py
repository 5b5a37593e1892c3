"""What a data source yields."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message, text_with_calls


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str
    supervised: bool = True  # matters for the assistant's turns only


class DetailedTurn(Turn):
    """A turn with more for the chat template, such as `tool_calls`. It still unpacks into three values."""

    details: Message

    def __new__(
        cls, role: str, content: str, supervised: bool = True, details: Message | None = None
    ) -> Self:
        turn = super().__new__(cls, role, content, supervised)
        turn.details = details or {}
        return turn

    def __repr__(self) -> str:
        return f"DetailedTurn{(*self, self.details)}"


def message_of(turn: Turn) -> Message:
    return {"role": turn.role, "content": turn.content, **getattr(turn, "details", {})}


def rewritten_turns(turns: list[Turn], rewrite: Callable[[str], str]) -> list[Turn]:
    return [
        DetailedTurn(turn.role, rewrite(turn.content), turn.supervised, turn.details)
        if isinstance(turn, DetailedTurn)
        else turn._replace(content=rewrite(turn.content))
        for turn in turns
    ]


def turn_rows(turns: list[Turn]) -> list[Message]:
    rows = [message_of(turn) for turn in turns]
    for row, turn in zip(rows, turns, strict=True):
        if turn.role == "assistant" and not turn.supervised:
            row["weight"] = 0
    return rows


def with_system(turns: list[Turn], system: str | None) -> list[Turn]:
    """A conversation's own system turn outranks `system`."""
    if not system or any(turn.role == "system" for turn in turns):
        return turns
    return [Turn("system", str(system)), *turns]


@dataclass(slots=True)
class Record:
    """A document or a conversation."""

    content: str | list[Turn]
    domain: str = "all"
    where: str = "a record"  # file and line, for messages
    complete: bool = True  # false for a part of a longer text, which gets no end-of-text token
    template_args: dict[str, Any] | None = field(default=None, repr=False)  # of this row, such as its tools
    # All its columns, as the file has them. They change nothing in training.
    source_row: dict[str, Any] | None = field(default=None, repr=False, compare=False, kw_only=True)

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(
            text_with_calls(message_of(turn)) if isinstance(turn, DetailedTurn) else turn.content
            for turn in self.content
        )

    def whole_text(self, with_system: bool = True) -> str:
        """All that is trained on or read, for filters and for finding duplicates."""
        if isinstance(self.content, str) or with_system:
            return self.text()
        return Record([turn for turn in self.content if turn.role != "system"]).text()

    def rewritten(self, rewrite: Callable[[str], str]) -> Self:
        """With its text, or the text of each turn, replaced."""
        if isinstance(self.content, str):
            return replace(self, content=rewrite(self.content))
        return replace(self, content=rewritten_turns(self.content, rewrite))

    def as_row(self) -> dict[str, Any]:
        """For a file of JSON Lines, from which lmexp reads the same record."""
        if isinstance(self.content, str):
            return {"text": self.content, "domain": self.domain}
        row = {"messages": turn_rows(self.content), "domain": self.domain}
        return row | ({"chat_template_kwargs": self.template_args} if self.template_args else {})

    def content_hash(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.text().encode(), digest_size=8).digest(), "little")


@dataclass(slots=True)
class Rejected:
    """A row that gives no record. A broken one stops the run, unless skipping was asked for."""

    where: str
    reason: str
    broken: bool = True

    def error(self) -> UserError:
        return UserError(f"{self.where}: {self.reason}. To leave out such rows, set data.skip_bad_rows=true.")


class BadRow(Exception):
    """Raised while one row is read; its reader turns it into a `Rejected`."""
