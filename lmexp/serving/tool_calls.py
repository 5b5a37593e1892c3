"""Tool calls in a model's text: JSON between <tool_call> tags, or an answer that is JSON and nothing else."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

OPENING = "<tool_call>"
CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class ToolCallFilter:
    """Lets an answer's text through, but holds back what may turn out to be a call."""

    def __init__(self, names: Collection[str]) -> None:
        self.names, self._held, self._has_spoken = names, "", False

    def push(self, piece: str) -> str:
        if not self.names:
            return piece
        held = self._held = self._held + piece
        if not self._has_spoken and held.lstrip()[:1] in ("", "{", "["):
            return ""
        begun = (size for size in range(len(OPENING)) if held.endswith(OPENING[:size]))
        end = held.index(OPENING) if OPENING in held else len(held) - max(begun)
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
        if not (is_shaped and all(call.get("name") in self.names for call in calls)):
            return []
        return [_in_openai_form(call) for call in calls]


def _in_openai_form(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters"))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template wants nine letters and digits
    return {"id": call_id, "type": "function", "function": {"name": call["name"], "arguments": arguments}}
