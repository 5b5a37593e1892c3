"""`data=chat`: conversations from rows in the shapes that people have."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.data.chat.messages import REASONING_FIELDS
from lmexp.data.chat.turns import ROLES, TRUTH, TURN_PARTS, is_turn, read_turns, role_of
from lmexp.data.readers.fields import Fields, field_name, found_fields, is_filled
from lmexp.data.readers.file_source import FileSource, Unusable
from lmexp.data.readers.tables.cells import Row, cell_text, parse_cell
from lmexp.data.records import BadRow, DetailedTurn, Record, Rejected, Turn, with_system
from lmexp.data.store.prompts import PromptRecord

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
TURN_KEYS = (*TURN_PARTS, "weight", *ROLES)  # the keys of `data.fields` that name something within a turn


class ChatData(FileSource):
    kind = "chat"
    mappable = tuple(dict.fromkeys(itertools.chain(*PARTS.values(), TURN_KEYS, ["label"])))

    def check_fields(self, names: list[str]) -> str | None:
        if problem := self._missing_mapped_field(names):
            return problem
        has = {part for part in PARTS if any(name in names for name in self._names[part])}
        has_prompt = "prompt" in has or "input" in names
        if "messages" in has or (has_prompt and ("completion" in has or self._gives_prompts)):
            return None
        if self._gives_prompts:
            return f"no prompt; {found_fields(names)}. Name yours with 'data.fields={{prompt: NAME}}'"
        if "rejected" in names:
            return "these are preference pairs. Use data=preferences, or 'data.fields={completion: chosen}'"
        return f"no known shape of conversation; {found_fields(names)}. Name yours with {MAPPING_EXAMPLE}"

    def _missing_mapped_field(self, names: list[str]) -> str | None:
        mapped = {theirs for ours, theirs in self.fields.items() if theirs and ours not in TURN_KEYS}
        missing = sorted(mapped - set(names))
        return f"data.fields names {missing[0]!r}, but {found_fields(names)}" if missing else None

    def rows(self, file: Path) -> Iterator[Row | Rejected]:
        """A file whose rows are turns holds one conversation."""
        rows = super().rows(file)
        head = list(itertools.islice(rows, 1))
        names = [field_name(name) for row in head if isinstance(row, tuple) for name in row[1]]
        rows = itertools.chain(head, rows)
        if is_turn(names) and self.check_fields(names) is not None:
            return iter([self._as_one_row(rows, file)])
        return rows

    def _as_one_row(self, rows: Iterator[Row | Rejected], file: Path) -> Row | Rejected:
        messages = []
        for row in rows:
            if isinstance(row, Rejected):
                return row
            messages.append(row[1])
        for name, value in messages[0].items():
            is_id = CONVERSATION_ID.fullmatch(field_name(name))
            if is_id and any(message.get(name) != value for message in messages):
                fix = f"make one row of messages for each {name}"
                return Rejected(str(file), f"its rows are turns of several conversations; {fix}")
        return str(file), {self.fields.get("messages", "messages"): messages}

    def record_of(self, row: dict[str, Any], domain: str, where: str) -> Record:
        if self._gives_prompts:
            return self._prompt_record(row, domain, where)
        is_generated = self._check_generated(row, where)
        if "label" in self.fields or not is_generated:  # beside a new answer, a label is about the prompt
            self._check_rating(row, where)
        return Record(self.content_of(row), domain, where, template_args=self._template_args(row, where))

    def content_of(self, row: dict[str, Any]) -> list[Turn]:
        pair_is_mapped = any(name in self.fields for name in PARTS["prompt"] + PARTS["completion"])
        messages = None if pair_is_mapped else self._one(row, "messages")
        turns = self._with_system(self._turns(messages) if messages else self._pair(row), row)
        if self._gives_prompts:
            if turns[-1].role != "assistant":
                turns.append(Turn("assistant", self._reference(row)))
            if len(turns) == 1:
                raise Unusable("empty prompt")
        elif not any(turn.role == "assistant" and turn.supervised for turn in turns):
            raise Unusable("no answer to learn from")
        if {turn.content.strip() for turn in turns if turn.role == "user"} == {""}:
            raise Unusable("empty prompt")
        return turns

    def _prompt_record(self, row: dict[str, Any], domain: str, where: str) -> Record:
        content, arguments = self.content_of(row), self._template_args(row, where)
        is_text = not self._filled(row, "messages") and not isinstance(self._one(row, "prompt"), list)
        columns = row.read_all() if self._gives_columns and isinstance(row, Fields) else {}
        for name, value in self._filled(row, "context").items():
            if columns and is_text and row.get("prompt") and isinstance(value, str):
                note = f"{name!r} is added to the prompt. If only the rewards should see it, rename it"
                self.notes.setdefault(note, where)
        return PromptRecord(content, domain, where, True, arguments, columns, is_text)

    def _reference(self, row: dict[str, Any]) -> str:
        """A prompt's own answer as a text. It is not trained on, so it may be any JSON value."""
        answer = self._one(row, "completion")
        if answer is None:
            answer = row.get("reference")
        if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and is_turn(list(answer[-1])):
            return self._turns(answer)[-1].content
        if isinstance(answer, dict) and self._is_answer_turn(answer):
            return self._turns([answer])[-1].content
        if isinstance(answer, list | dict):
            return _as_json(answer)
        return cell_text(answer, "completion")

    def _with_system(self, turns: list[Turn], row: dict[str, Any]) -> list[Turn]:
        """Beside a system turn, the row's own system text stays unread, and so the user is told of it."""
        if any(turn.role == "system" for turn in turns):
            return turns
        return with_system(turns, cell_text(self._one(row, "system"), "system"))

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        """For each part, the user's names if they gave any, else the known ones that mean nothing else."""
        names = {}
        for part, usual in PARTS.items():
            mapped = [self.fields[name] for name in usual if name in self.fields]
            known = [name for name in usual if name not in self.fields.values()]
            # The user's `system` may name a role rather than a field.
            names[part] = mapped if mapped and part != "system" else mapped + known
        return names

    def _filled(self, row: dict[str, Any], part: str) -> dict[str, Any]:
        return {name: row[name] for name in self._names[part] if row.get(name) not in (None, "", [])}

    def _one(self, row: dict[str, Any], part: str) -> Any:
        filled = self._filled(row, part)
        if (
            self._gives_prompts and "prompt" in filled
        ):  # data for TRL keeps the question that it was made from
            return filled["prompt"]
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
        context = self._filled(row, "context")
        if self._gives_columns:  # one that is no text can only be meant for a reward
            context = {name: value for name, value in context.items() if not isinstance(value, list | dict)}
        parts = {"prompt": prompt, **context}
        texts = (cell_text(value, name) for name, value in parts.items())
        question = "\n\n".join(text for text in texts if text.strip())
        if not question:
            raise Unusable("empty prompt")
        return [*history_turns(row.get("history")), Turn("user", question)]

    def _pair(self, row: dict[str, Any]) -> list[Turn]:
        asked = self._asked(row)
        if self._gives_prompts:
            return asked
        completion = self._one(row, "completion")
        if isinstance(completion, list):
            return asked + self._turns(completion)
        if isinstance(completion, dict) and self._is_answer_turn(completion):
            return asked + self._turns([completion])
        answer = _as_json(completion) if isinstance(completion, dict) else cell_text(completion, "completion")
        turn = Turn("assistant", answer, bool(answer.strip()))
        for name in REASONING_FIELDS:
            if row.get(name) and isinstance(row[name], str) and name not in self.fields.values():
                return [*asked, DetailedTurn(*turn, {"reasoning_content": row[name]})]
        return [*asked, turn]

    def _is_answer_turn(self, completion: dict[str, Any]) -> bool:
        """Any other object is an answer in JSON, even one with fields such as `role` or `from`."""
        fields = {field_name(name): value for name, value in completion.items()}
        speakers = [fields.get(name) for name in TURN_PARTS["role"]]
        return is_turn(list(fields)) and any(
            role_of(str(each), self.fields) == "assistant" for each in speakers
        )

    def _turns(self, messages: Any) -> list[Turn]:
        return read_turns(messages, self.fields)

    def _check_generated(self, row: dict[str, Any], where: str) -> bool:
        """Whether task=generate wrote the row. Looking up the fields that it adds spares them a warning."""
        if "finish_reason" not in row or "sample" not in row:
            return False
        finish_reason, _, _ = map(row.get, ("finish_reason", "sample", "reference"))
        if finish_reason in ("length", "context"):
            self.notes.setdefault("Answers that were cut off are trained on as if they ended there", where)
        return True

    def _check_rating(self, row: dict[str, Any], where: str) -> None:
        """True or false is plain enough to act on. What a number means, only the user knows."""
        is_mapped = "label" in self.fields
        known = [name for name in RATINGS if name not in self.fields.values()]
        names = [self.fields["label"]] if is_mapped else known
        for name in names:
            if not name or name not in row or not is_filled(row[name]):
                continue
            rating = str(row[name]).strip().lower()
            is_plain = rating in ("true", "false") or (is_mapped and rating in TRUTH)
            if not is_plain:
                self.notes.setdefault(
                    f"Rows whose {name!r} is neither true nor false are all trained on as good answers. "
                    f"If 0 marks a bad one, set 'data.fields={{label: {name}}}'; otherwise filter the file",
                    where,
                )
            elif not TRUTH[rating]:
                raise Unusable(f"rated as a bad answer by {name!r}")

    def _template_args(self, row: dict[str, Any], where: str) -> dict[str, Any] | None:
        if row.get("documents") and not isinstance(row["documents"], list):
            self.notes.setdefault("'documents' is not a list, so the chat template does not get it", where)
        return template_args_of(row)


def _as_json(value: Any) -> str:
    """Tables also hold dates and decimals, which become text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def template_args_of(row: dict[str, Any]) -> dict[str, Any] | None:
    """What a row gives the chat template besides its turns."""
    arguments: dict[str, Any] = {}
    for name, kind in ("chat_template_kwargs", dict), ("functions", list), ("tools", list):
        value = row.get(name)
        if isinstance(value, str) and value.strip().startswith(("[", "{")):
            value = parse_cell(value)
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


def history_turns(history: Any) -> list[Turn]:
    """Alpaca rows may carry earlier exchanges as [prompt, answer] pairs."""
    if isinstance(history, str) and history.strip():
        history = parse_cell(history)
    if not history:
        return []
    turns = []
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("history should be a list of [prompt, answer] pairs")
        prompt, answer = (cell_text(text, "history") for text in pair)
        turns += [Turn("user", prompt), Turn("assistant", answer)]
    return turns
