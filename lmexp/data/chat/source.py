"""`data=chat`: conversations from rows in the shapes that people have."""

import json
from typing import Any

from lmexp.data.readers.file_source import FileSource, Unusable, found_fields
from lmexp.data.readers.tables import cell_text, field_name, parse_json
from lmexp.data.records import BadRow, Turn

# Each part of a row, and the field names that are known to hold it.
PARTS = {
    "prompt": ("prompt", "instruction", "question"),
    "completion": ("completion", "output", "response", "answer"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
}
TURN_PARTS = {"role": ("role", "from"), "content": ("content", "value", "text")}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation"),
}
MAPPING_EXAMPLE = "'data.fields={prompt: NAME, completion: NAME}'"


class ChatData(FileSource):
    kind = "chat"
    mappable = (
        *(name for names in PARTS.values() for name in names),
        *TURN_PARTS,
        "user",
        "assistant",
        "tool",
    )

    def check_fields(self, names: list[str]) -> str | None:
        mapped = {theirs for ours, theirs in self.fields.items() if ours not in (*TURN_PARTS, *ROLES)}
        if missing := sorted(mapped - set(names)):
            return f"data.fields names {missing[0]!r}, but {found_fields(names)}"
        has = {part for part in PARTS if any(name in names for name in self._names(part))}
        if "messages" in has or ("completion" in has and ("prompt" in has or "input" in names)):
            return None
        return f"no known shape of conversation; {found_fields(names)}. Name yours with {MAPPING_EXAMPLE}"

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

    def _pair(self, row: dict[str, Any]) -> list[Turn]:
        prompt, completion = self._one(row, "prompt"), self._one(row, "completion")
        if isinstance(prompt, list):
            asked = [turn._replace(supervised=False) for turn in self._turns(prompt)]
        else:
            parts = {"prompt": prompt, **self._filled(row, "context")}
            texts = (cell_text(value, name) for name, value in parts.items())
            question = "\n\n".join(text for text in texts if text.strip())
            if not question:
                raise Unusable("empty prompt")
            asked = [*_history(row.get("history")), Turn("user", question)]
        if isinstance(completion, list):
            return asked + self._turns(completion)
        answer = cell_text(completion, "completion")
        return [*asked, Turn("assistant", answer, bool(answer.strip()))]

    def _turns(self, messages: Any) -> list[Turn]:
        if isinstance(messages, str):  # a spreadsheet cell
            messages = parse_json(messages)
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRow("messages should be a list of objects, each with a role and content")
        return [self._turn({field_name(key): value for key, value in turn.items()}) for turn in messages]

    def _turn(self, message: dict[str, Any]) -> Turn:
        keys = {
            part: [name for name in (self.fields.get(part), *names) if name and name in message]
            for part, names in TURN_PARTS.items()
        }
        calls = _tool_calls(message)
        if not keys["role"] or not (keys["content"] or calls):
            fix = "Name yours with 'data.fields={role: NAME, content: NAME}'"
            raise BadRow(f"a turn needs a role and content; {found_fields(list(message))}. {fix}")
        speaker, content = (
            next((message[k] for k in keys[part] if message[k] is not None), None) for part in keys
        )
        text = _content_text(content)
        text = "\n".join([text, *calls] if text else calls)
        weight = message.get("weight")
        if weight not in (None, 0, 1, "0", "1"):
            raise BadRow(f"a turn's weight should be 0 or 1, not {str(weight)[:20]}")
        role = self._role(field_name(cell_text(speaker, "role")))
        return Turn(role, text, weight not in (0, "0") and bool(text.strip()))

    def _role(self, speaker: str) -> str:
        mapped = (role for role in ROLES if self.fields.get(role) == speaker)
        known = (role for role, names in ROLES.items() if speaker in names)
        if role := next(mapped, None) or next(known, None):
            return role
        raise BadRow(
            f"unknown role {speaker[:40]!r}; say who it is with 'data.fields={{user: NAME, assistant: NAME}}'"
        )


def _content_text(content: Any) -> str:
    if not isinstance(content, list):
        return cell_text(content, "content")
    texts = []
    for part in content:
        if isinstance(part, dict):
            fields = {field_name(key): value for key, value in part.items()}
            if fields.get("text") is None:
                raise BadRow(
                    f"a content part of type {str(fields.get('type'))[:40]!r} is not text; remove it"
                )
            part = fields["text"]
        texts.append(cell_text(part, "content"))
    return "".join(texts)


def _tool_calls(message: dict[str, Any]) -> list[str]:
    """Calls as text, since most chat templates have no place for them."""
    calls = message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRow("tool_calls should be a list of objects")
    texts = []
    for call in calls:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = parse_json(arguments or "{}")
        spelled = json.dumps(
            {"name": function.get("name"), "arguments": arguments}, ensure_ascii=False, default=str
        )
        texts.append(f"<tool_call>\n{spelled}\n</tool_call>")
    return texts


def _history(history: Any) -> list[Turn]:
    """Alpaca rows may carry earlier exchanges as [prompt, answer] pairs."""
    if isinstance(history, str) and history.strip():
        history = parse_json(history)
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
