"""One turn of a conversation, from the object that a file has for it."""

from typing import Any

from lmexp.data.chat.messages import REASONING_FIELDS
from lmexp.data.readers.file_source import found_fields
from lmexp.data.readers.tables.cells import cell_text, field_name, parse_cell, parse_json
from lmexp.data.records import BadRow, DetailedTurn, Turn

TURN_PARTS = {"role": ("role", "from"), "content": ("content", "value", "text")}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation"),
}
FLAGS = ("weight", "loss", "train", "training", "label")  # a turn with one that is off is context only
KNOWN_DETAILS = ("tool_calls", "function_call", "tool_call_id", "name", *REASONING_FIELDS)
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_turns(messages: Any, fields: dict[str, str]) -> list[Turn]:
    """`fields` is the user's mapping of names."""
    if isinstance(messages, str):  # a spreadsheet cell
        messages = parse_cell(messages)
    if isinstance(messages, list):  # Parquet may hold each turn as JSON text
        messages = [
            parse_json(each) if isinstance(each, str) and each.startswith("{") else each for each in messages
        ]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow("messages should be a list of objects, each with a role and content")
    return [_turn(message, fields) for message in messages]


def _turn(raw: dict[str, Any], fields: dict[str, str]) -> Turn:
    message = {field_name(key): value for key, value in raw.items()}
    role_keys, content_keys = (
        [name for name in (fields.get(part), *names) if name and name in message]
        for part, names in TURN_PARTS.items()
    )
    # The template gets every other field: a known one by its usual name, the rest as they are spelled.
    details = {
        field_name(key) if field_name(key) in KNOWN_DETAILS else key: value
        for key, value in raw.items()
        if value is not None and field_name(key) not in (*role_keys, *content_keys, *FLAGS)
    }
    calls = _tool_calls(details.pop("tool_calls", None), details.pop("function_call", None))
    if not role_keys or not (content_keys or calls or len(message) == 1):  # Arrow drops a null content
        fix = "Name yours with 'data.fields={role: NAME, content: NAME}'"
        raise BadRow(f"a turn needs a role and content; {found_fields(list(message))}. {fix}")

    role = _role(field_name(cell_text(_first(message, role_keys), "role")), fields)
    content = _first(message, content_keys)
    text, reasoning = _content_text(content)
    if reasoning:
        details["reasoning_content"] = reasoning
    if calls:
        details |= {"tool_calls": calls} | ({"content": None} if content is None else {})
    supervised = _is_learned(message) and bool(text.strip() or calls)
    return DetailedTurn(role, text, supervised, details) if details else Turn(role, text, supervised)


def _first(message: dict[str, Any], keys: list[str]) -> Any:
    return next((message[key] for key in keys if message[key] is not None), None)


def _is_learned(message: dict[str, Any]) -> bool:
    for flag in FLAGS:
        if (value := message.get(flag)) is None:
            continue
        spelled = str(value).strip().lower()
        if spelled not in TRUTH and flag != "label":
            raise BadRow(f"a turn's {flag} should be 0 or 1, not {spelled[:20]}")
        if (spelled == "false") if flag == "label" else not TRUTH[spelled]:
            return False
    return True


def _role(speaker: str, fields: dict[str, str]) -> str:
    mapped = (role for role in ROLES if fields.get(role) == speaker)
    known = (role for role, names in ROLES.items() if speaker in names)
    if role := next(mapped, None) or next(known, None):
        return role
    raise BadRow(
        f"unknown role {speaker[:40]!r}; say who it is with 'data.fields={{user: NAME, assistant: NAME}}'"
    )


def _content_text(content: Any) -> tuple[str, str]:
    """The text, and the reasoning that some formats keep among its parts."""
    if not isinstance(content, list):
        return cell_text(content, "content"), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        if not isinstance(part, dict):
            texts.append(cell_text(part, "content"))
            continue
        fields = {field_name(key): value for key, value in part.items()}
        kind = str(fields.get("type") or "text").lower()
        is_text, is_thought = kind.endswith("text"), kind in ("thinking", "reasoning")
        keys = [key for key in ("text", "value", "content", kind) if key in fields]
        text = _first(fields, keys) if is_text or is_thought else fields.get("text")
        if text is None:
            raise BadRow(f"a content part of type {kind[:40]!r} is not text; remove it")
        (thoughts if is_thought else texts).append(cell_text(text, "content"))
    return "".join(texts), "".join(thoughts)


def _tool_calls(calls: Any, single: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, but with the arguments as an object, which is how templates want them."""
    calls = (parse_cell(calls) if calls and isinstance(calls, str) else calls) or ([single] if single else [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRow("tool_calls should be a list of objects")
    whole = []
    for call in calls:
        if not isinstance(call.get("function"), dict):
            call = {"type": "function", "function": call} | ({"id": call["id"]} if "id" in call else {})
        arguments = call["function"].get("arguments") or {}
        try:
            parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
        except BadRow as error:
            raise BadRow(f"a tool call's arguments: {str(error).partition('; ')[0]}") from None
        whole.append(call | {"function": call["function"] | {"arguments": parsed}})
    return whole
