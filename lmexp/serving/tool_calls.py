"""Tool calls in a model's text: JSON between <tool_call> tags, or an answer that is JSON and nothing else."""

import copy
import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from lmexp.data.readers.tables.cells import parse_json
from lmexp.data.records import BadRow
from lmexp.inference.grammars import CALL
from lmexp.inference.text_stream import unfinished_length

CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class ToolCallFilter:
    """Lets an answer's text through, but holds back what may turn out to be a call."""

    def __init__(self, names: Collection[str], takes_bare_json: bool = True) -> None:
        self.names, self._held, self._has_spoken = names, "", not takes_bare_json

    def push(self, piece: str) -> str:
        if not self.names:
            return piece
        held = self._held = self._held + piece
        if not self._has_spoken and held.lstrip()[:1] in ("", "{", "["):
            return ""
        end = held.index(CALL) if CALL in held else len(held) - unfinished_length(held, [CALL])
        text = held[:end].rstrip()  # white space before a call belongs to it
        self._held, self._has_spoken = held[len(text) :], True
        return text

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls. What is no well-formed call of a known tool stays text."""
        if not self._has_spoken and (bare := self._calls(self._held)):
            return "", bare
        calls: list[dict[str, Any]] = []

        def taken_out(match: re.Match[str]) -> str:
            found = self._calls(match[1])
            calls.extend(found)
            return "" if found else match[0]

        rest = TAGGED.sub(taken_out, self._held)
        return rest.rstrip() if calls else rest, calls

    def _calls(self, text: str) -> list[dict[str, Any]]:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return []
        calls = value if isinstance(value, list) else [value]
        is_shaped = all(isinstance(call, dict) and call.keys() <= CALL_KEYS for call in calls)
        if not (is_shaped and all(call.get("name") in list(self.names) for call in calls)):
            return []
        return [_in_openai_form(call) for call in calls]


def _in_openai_form(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters"))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    arguments = arguments.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays escaped
    call_id = secrets.token_hex(5)[:9]  # Mistral's template wants nine letters and digits
    return {"id": call_id, "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def with_readable_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A model can write arguments that are no JSON object, and templates take nothing else. They become one."""
    readable = copy.deepcopy(messages)
    for message in readable:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            function = call.get("function") if isinstance(call, dict) else None
            if isinstance(function, dict) and not _is_object(function.get("arguments") or {}):
                function["arguments"] = {"arguments": function["arguments"]}
    return readable


def _is_object(arguments: Any) -> bool:
    try:
        return isinstance(parse_json(arguments) if isinstance(arguments, str) else arguments, dict)
    except BadRow:
        return False
