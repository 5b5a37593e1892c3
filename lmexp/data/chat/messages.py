"""Messages as chat templates take them: dicts with a role, content, and perhaps reasoning and tool calls."""

import json
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
KNOWN_DETAILS = ("tool_calls", "tool_call_id", "name", *REASONING_FIELDS)  # of a message, beside its content
THINK, END_THINK = "<think>", "</think>"


def normalized(message: Message) -> Message:
    """As transformers hands it over: without null fields, and with its reasoning under both usual names."""
    kept = {key: value for key, value in message.items() if value is not None}
    for field in REASONING_FIELDS:
        if field in kept:
            return {"thinking": kept[field], **kept, "reasoning_content": kept[field]}
    return kept


def reasoning_of(message: Message) -> str:
    """From its own field, or from between think tags in the content."""
    inline = (message.get("content") or "").rpartition(END_THINK)[0].replace(THINK, "", 1)
    return str(message.get("reasoning_content") or inline).strip()


def without_reasoning(message: Message) -> Message:
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if plain.get("content"):
        plain["content"] = final_answer(plain["content"])
    return plain


def final_answer(text: str) -> str:
    """What follows the reasoning, if there is any."""
    return text.rpartition(END_THINK)[2].lstrip("\n") if END_THINK in text else text


def text_with_calls(message: Message) -> str:
    """The content, then each tool call as JSON between tags."""
    parts = [message["content"]] if message.get("content") else []
    for call in message.get("tool_calls") or ():
        function = {key: call["function"].get(key) for key in ("name", "arguments")}
        parts.append(f"<tool_call>\n{json.dumps(function, ensure_ascii=False, default=str)}\n</tool_call>")
    return "\n".join(parts)


def _with_content(message: Message) -> Message:
    return {"content": ""} | message


def _with_spelled_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"].get("arguments"), ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def _with_calls_as_text(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": text_with_calls(message)}


# Templates differ in how they want a turn with tool calls. Each gets the first form whose call it shows.
CALL_FORMS: tuple[Callable[[Message], Message], ...] = (
    dict,
    _with_content,
    _with_spelled_arguments,
    _with_calls_as_text,
)
