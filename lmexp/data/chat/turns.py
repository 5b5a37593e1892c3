"""One turn of a conversation, from the object that a file has for it."""

import re
from typing import Any

from lmexp.data.chat.messages import KNOWN_DETAILS
from lmexp.data.readers.fields import field_name, found_fields
from lmexp.data.readers.tables.cells import cell_text, parse_cell, parse_json
from lmexp.data.records import BadRow, DetailedTurn, Turn

TURN_PARTS = {"role": ("role", "from"), "content": ("content", "value", "text")}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation"),
}
# An answer with a flag that is off is context only. `mask` is no flag, since tools disagree on its sense.
FLAG = re.compile(r"(loss[-_ ]?)?weight|loss|train(ing|able)?|learn")
STRICT_FLAGS = ("weight", "loss", "train", "training")  # these may hold nothing but 0 or 1
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_turn(names: list[str]) -> bool:
    return all(any(name in names for name in known) for known in TURN_PARTS.values())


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


def role_of(speaker: str, fields: dict[str, str]) -> str | None:
    mapped = [role for role in ROLES if fields.get(role) == speaker]
    known = [role for role, names in ROLES.items() if speaker in names]
    return next(iter(mapped + known), None)


def _turn(raw: dict[str, Any], fields: dict[str, str]) -> Turn:
    message = {field_name(key): value for key, value in raw.items()}
    role_keys = [key for key in (fields.get("role"), *TURN_PARTS["role"]) if key in message]
    content_keys = [key for key in (fields.get("content"), *TURN_PARTS["content"]) if key in message]
    calls = _tool_calls(message.get("tool_calls"), message.get("function_call"))
    if not role_keys or not (content_keys or calls or len(message) == 1):  # Arrow drops a null content
        fix = "Name yours with 'data.fields={role: NAME, content: NAME}'"
        raise BadRow(f"a turn needs a role and content; {found_fields(list(message))}. {fix}")

    speaker = field_name(cell_text(_first(message, role_keys), "role"))
    role = role_of(speaker, fields)
    if role is None:
        fix = "say who it is with 'data.fields={user: NAME, assistant: NAME}'"
        raise BadRow(f"unknown role {speaker[:40]!r}; {fix}")

    flags = _flags(message, fields.get("weight"))
    # Only answers are trained on, so a flag that asks for another turn cannot be honoured.
    honoured = [name for name, is_on in flags.items() if role == "assistant" or not is_on]
    used = (*role_keys, *content_keys, *honoured, "tool_calls", "function_call")
    # The template gets every other field. The encoder names those that the template does not read either.
    details = {
        field_name(key) if field_name(key) in KNOWN_DETAILS else key: value
        for key, value in raw.items()
        if value is not None and field_name(key) not in used
    }
    content = _first(message, content_keys)
    text, part_details = _read_content(content)
    details |= part_details
    if calls:
        details["tool_calls"] = calls
        if content is None:
            details["content"] = None
    supervised = all(flags.values()) and bool(text.strip() or calls)
    return DetailedTurn(role, text, supervised, details) if details else Turn(role, text, supervised)


def _first(message: dict[str, Any], keys: list[Any]) -> Any:
    return next((message[key] for key in keys if message[key] is not None), None)


def _flags(message: dict[str, Any], own_name: str | None) -> dict[str, bool]:
    """The fields that plainly say whether the turn is trained on."""
    flags = {}
    for name, value in message.items():
        if value is None or not (FLAG.fullmatch(name) or name in ("label", own_name)):
            continue
        spelled = str(value).strip().lower()
        is_class_label = name == "label" and name != own_name and spelled not in ("true", "false")
        if spelled in TRUTH and not is_class_label:
            flags[name] = TRUTH[spelled]
        elif name in (*STRICT_FLAGS, own_name):
            raise BadRow(f"a turn's {name} should be 0 or 1, not {spelled[:20]}")
    return flags


def _read_content(content: Any) -> tuple[str, dict[str, Any]]:
    """The text, and what else its parts hold: the reasoning, and fields such as a part's own weight."""
    text = ""
    details: dict[str, Any] = {}
    for part in content if isinstance(content, list) else [content]:
        if not (isinstance(content, list) and isinstance(part, dict)):
            text += cell_text(part, "content")
            continue
        fields = {field_name(key): value for key, value in part.items()}
        kind = str(fields.pop("type", None) or "text").lower()
        is_thought = kind in ("thinking", "reasoning")
        keys = ("text", "value", "content", kind) if is_thought or kind.endswith("text") else ("text",)
        value = _first(fields, [key for key in keys if key in fields])
        if value is None:
            raise BadRow(f"a content part of type {kind[:40]!r} is not text; remove it")
        details |= {f"content.{key}": entry for key, entry in fields.items() if key not in keys}
        if not is_thought:
            text += cell_text(value, "content")
        elif thought := cell_text(value, "content"):
            details["reasoning_content"] = details.get("reasoning_content", "") + thought
    return text, details


def _tool_calls(calls: Any, single: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, but with the arguments as an object, which is how templates want them."""
    if calls and isinstance(calls, str):
        calls = parse_cell(calls)
    if not calls:
        calls = [single] if single else []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRow("tool_calls should be a list of objects")
    whole = []
    for call in calls:
        if not isinstance(call.get("function"), dict):
            call_id = {"id": call["id"]} if "id" in call else {}
            call = {"type": "function", "function": call, **call_id}
        arguments = call["function"].get("arguments") or {}
        try:
            parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
        except BadRow as error:
            raise BadRow(f"a tool call's arguments: {str(error).partition('; ')[0]}") from None
        whole.append(call | {"function": call["function"] | {"arguments": parsed}})
    return whole
