"""What a data source yields."""

import hashlib
from dataclasses import dataclass, field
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

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(
            text_with_calls(message_of(turn)) if isinstance(turn, DetailedTurn) else turn.content
            for turn in self.content
        )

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
