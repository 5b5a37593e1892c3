"""`data=chat`: conversations from rows in the shapes that people have."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmexp.data.chat.messages import REASONING_FIELDS
from lmexp.data.chat.turns import ROLES, TURN_PARTS, read_turns
from lmexp.data.readers.file_source import FileSource, Unusable, found_fields
from lmexp.data.readers.tables.cells import Row, cell_text, field_name, parse_cell
from lmexp.data.records import BadRow, DetailedTurn, Record, Rejected, Turn

# Each part of a row, and the field names that are known to hold it.
PARTS = {
    "prompt": ("prompt", "instruction", "question"),
    "completion": ("completion", "output", "response", "answer"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
}
RATINGS = ("label", "kto_tag", "rating", "score", "reward", "helpfulness")
CONVERSATION_ID = re.compile(r"(conversation|session|dialog(ue)?|thread|chat)[_ ]?id")
MAPPING_EXAMPLE = "'data.fields={prompt: NAME, completion: NAME}'"


class ChatData(FileSource):
    kind = "chat"
    mappable = (
        *(name for names in PARTS.values() for name in names),
        *TURN_PARTS,
        "user",
        "assistant",
        "tool",
        "label",
    )

    def check_fields(self, names: list[str]) -> str | None:
        if problem := self._missing_mapped_field(names):
            return problem
        has = {part for part in PARTS if any(name in names for name in self._names(part))}
        if "messages" in has or ("completion" in has and ("prompt" in has or "input" in names)):
            return None
        if "rejected" in names:
            return "these are preference pairs. Use data=preferences, or 'data.fields={completion: chosen}'"
        return f"no known shape of conversation; {found_fields(names)}. Name yours with {MAPPING_EXAMPLE}"

    def _missing_mapped_field(self, names: list[str]) -> str | None:
        mapped = {
            theirs for ours, theirs in self.fields.items() if theirs and ours not in (*TURN_PARTS, *ROLES)
        }
        missing = sorted(mapped - set(names))
        return f"data.fields names {missing[0]!r}, but {found_fields(names)}" if missing else None

    def rows(self, file: Path) -> Iterator[Row | Rejected]:
        """A file whose rows are turns holds one conversation."""
        rows = super().rows(file)
        first = next(rows, None)
        names = [field_name(name) for name in first[1]] if isinstance(first, tuple) else []
        if not (isinstance(first, tuple) and is_turn(names) and self.check_fields(names)):
            return itertools.chain([first] if first else [], rows)
        turns = [first, *rows]
        if broken := [turn for turn in turns if isinstance(turn, Rejected)]:
            return iter(broken[:1])
        messages = [turn[1] for turn in turns if isinstance(turn, tuple)]
        for name in first[1]:
            if CONVERSATION_ID.fullmatch(field_name(name)) and any(
                each.get(name) != first[1][name] for each in messages
            ):
                reason = (
                    f"its rows are turns of several conversations; make one row of messages for each {name}"
                )
                return iter([Rejected(str(file), reason)])
        return iter([(str(file), {self.fields.get("messages", "messages"): messages})])

    def record_of(self, row: dict[str, Any], domain: str, where: str) -> Record:
        self._check_rating(row, where)
        return Record(self.content_of(row), domain, where, template_args=template_args_of(row))

    def content_of(self, row: dict[str, Any]) -> list[Turn]:
        pair_is_mapped = any(name in self.fields for name in PARTS["prompt"] + PARTS["completion"])
        messages = None if pair_is_mapped else self._one(row, "messages")
        turns = self._turns(messages) if messages else self._pair(row)
        system = cell_text(self._one(row, "system"), "system")
        if system and not any(turn.role == "system" for turn in turns):
            turns.insert(0, Turn("system", system))
        if not any(turn.role == "assistant" and turn.supervised for turn in turns):
            raise Unusable("no answer to learn from")
        if {turn.content.strip() for turn in turns if turn.role == "user"} == {""}:
            raise Unusable("empty prompt")
        return turns

    def _names(self, part: str) -> tuple[str, ...]:
        """The user's names for a part if they gave any, else the known ones that mean nothing else."""
        mapped = tuple(self.fields[name] for name in PARTS[part] if name in self.fields)
        taken = self.fields.values()
        if part == "system":  # may name a role rather than a field
            return (*mapped, *(name for name in PARTS[part] if name not in taken))
        return mapped or tuple(name for name in PARTS[part] if name not in taken)

    def _filled(self, row: dict[str, Any], part: str) -> dict[str, Any]:
        return {name: row[name] for name in self._names(part) if row.get(name) not in (None, "", [])}

    def _one(self, row: dict[str, Any], part: str) -> Any:
        filled = self._filled(row, part)
        values = list(filled.values())
        if any(value != values[0] for value in values):
            raise BadRow(
                f"{' and '.join(filled)} could each be the {part}; choose with 'data.fields={{{part}: NAME}}'"
            )
        return values[0] if values else None

    def _asked(self, row: dict[str, Any]) -> list[Turn]:
        prompt = self._one(row, "prompt")
        if isinstance(prompt, list):
            return [as_context(turn) for turn in self._turns(prompt)]
        parts = {"prompt": prompt, **self._filled(row, "context")}
        texts = (cell_text(value, name) for name, value in parts.items())
        question = "\n\n".join(text for text in texts if text.strip())
        if not question:
            raise Unusable("empty prompt")
        return [*_history(row.get("history")), Turn("user", question)]

    def _pair(self, row: dict[str, Any]) -> list[Turn]:
        asked = self._asked(row)
        completion = self._one(row, "completion")
        if isinstance(completion, list):
            return asked + self._turns(completion)
        answer = cell_text(completion, "completion")
        turn = Turn("assistant", answer, bool(answer.strip()))
        for name in REASONING_FIELDS:
            if row.get(name) and isinstance(row[name], str) and name not in self.fields.values():
                return [*asked, DetailedTurn(*turn, {"reasoning_content": row[name]})]
        return [*asked, turn]

    def _turns(self, messages: Any) -> list[Turn]:
        return read_turns(messages, self.fields)

    def _check_rating(self, row: dict[str, Any], where: str) -> None:
        """True or false is plain enough to act on. What a number means, only the user knows."""
        names = (self.fields["label"],) if "label" in self.fields else RATINGS
        for name in names:
            if name not in row or (name in self.fields.values() and "label" not in self.fields):
                continue
            rating = str(row[name]).strip().lower()
            if rating == "false" or ("label" in self.fields and rating in ("0", "0.0")):
                raise Unusable(f"rated as a bad answer by {name!r}")
            if "label" not in self.fields and re.fullmatch(r"-?[\d.]+", rating):
                self.notes.setdefault(
                    f"Rows have a number in {name!r}, and all are trained on as good answers. "
                    f"If 0 marks a bad one, set 'data.fields={{label: {name}}}'; otherwise filter the file",
                    where,
                )


def is_turn(names: list[str]) -> bool:
    return all(any(name in names for name in known) for known in TURN_PARTS.values())


def template_args_of(row: dict[str, Any]) -> dict[str, Any] | None:
    arguments: dict[str, Any] = {}
    for name, kind in ("chat_template_kwargs", dict), ("functions", list), ("tools", list):
        value = row.get(name)
        value = (
            parse_cell(value) if isinstance(value, str) and value.strip().startswith(("[", "{")) else value
        )
        if not value:
            continue
        if not isinstance(value, kind):
            raise BadRow(f"{name} should be a JSON {'object' if kind is dict else 'list'}")
        arguments |= value if isinstance(value, dict) else {"tools": value}
    documents = row.get("documents")
    if documents and isinstance(documents, list):
        arguments["documents"] = documents
    return arguments or None


def as_context(turn: Turn) -> Turn:
    if isinstance(turn, DetailedTurn):
        return DetailedTurn(turn.role, turn.content, False, turn.details)
    return turn._replace(supervised=False)


def _history(history: Any) -> list[Turn]:
    """Alpaca rows may carry earlier exchanges as [prompt, answer] pairs."""
    if isinstance(history, str) and history.strip():
        history = parse_cell(history)
    if not history:
        return []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadRow("history should be a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return [
        Turn(role, cell_text(text, "history"))
        for pair in history
        for role, text in zip(roles, pair, strict=True)
    ]
