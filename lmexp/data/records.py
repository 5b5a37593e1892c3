"""What a data source yields."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from lmexp.checks import UserError


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str
    supervised: bool = True  # matters for the assistant's turns only


@dataclass(slots=True)
class Record:
    """A document or a conversation."""

    content: str | list[Turn]
    domain: str = "all"
    where: str = "a record"  # file and line, for messages
    complete: bool = True  # false for a part of a longer text, which gets no end-of-text token

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(turn.content for turn in self.content)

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
