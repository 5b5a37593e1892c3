"""The stateless part of OpenAI's Responses API, as a chat completion in another form."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

from lmexp.serving.errors import ApiError
from lmexp.serving.protocol import ChatBody, ConversationBody, Json, ResponsesBody
from lmexp.serving.replies import ChatReply
from lmexp.serving.scheduler import Token
from lmexp.serving.served import Served

# By the field of a chat's delta: the type of the item, and that of its text.
TEXTS = {"reasoning_content": ("reasoning", "reasoning_text"), "content": ("message", "output_text")}
WITH_LOG_PROBS = "message.output_text.logprobs"


class ResponsesReply(ChatReply):
    """The output is a list of items: the reasoning, the message, and each call. Events open, fill and close them."""

    prefix, last_event = "resp", ""

    def __init__(self, served: Served, body: ResponsesBody) -> None:
        super().__init__(served, _as_chat(body))
        self.asked = body
        self.items: list[Json] = []
        self.status = "in_progress"
        self._numbers = itertools.count()
        self._log_probs_held: list[Json] = []  # of tokens that have added no text yet

    def add(self, token: Token) -> list[Json]:
        events = []
        if token.place == 0:
            events = [
                {"type": f"response.{name}", "response": self.whole()} for name in ("created", "in_progress")
            ]
        for chunk in super().add(token):
            events += self._events_of(chunk["choices"][0])
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def closing_events(self) -> list[Json]:
        return []

    def error_event(self, error: ApiError) -> Json:
        described = {"message": str(error), "code": error.code, "param": error.param}
        return {"type": "error", **described, "sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        usage, asked = self._usage(), self.asked
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
        repeated = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "tools",
            "tool_choice",
            "text",
        }
        is_running = self.status == "in_progress"
        return {
            "id": self.head["id"],
            "object": "response",
            "created_at": self.head["created"],
            "model": self.served.name,
            "status": self.status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self.status == "incomplete" else None,
            "output": [] if is_running else self.items,
            "usage": None if is_running else counts,
            **asked.model_dump(include=repeated),
        }

    def _events_of(self, choice: Json) -> Iterator[Json]:
        delta, reason = choice["delta"], choice["finish_reason"]
        self._log_probs_held += choice["logprobs"]["content"] if choice["logprobs"] else []
        for field, (kind, text_kind) in TEXTS.items():
            if delta.get(field):
                yield from self._write(kind, text_kind, delta[field])
        if not reason:
            return
        calls = delta.get("tool_calls", [])
        if not calls:
            yield from self._write(*TEXTS["content"], "")  # an empty answer is a message too
        self.status = "incomplete" if reason == "length" else "completed"
        yield from self._close_text(self.status)
        for call in calls:
            yield from self._call(call)
        yield {"type": f"response.{self.status}", "response": self.whole()}

    def _write(self, kind: str, text_kind: str, text: str) -> Iterator[Json]:
        is_message = kind == "message"
        if not self.items or self.items[-1]["type"] != kind:
            yield from self._close_text("completed")
            own: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield self._open(kind, **own, content=[])
            part: Json = {"type": text_kind, "text": ""}
            if is_message:
                part |= {"annotations": [], "logprobs": []}
            self.items[-1]["content"] = [dict(part)]
            yield self._event("content_part.added", content_index=0, part=part)
        [part] = self.items[-1]["content"]
        part["text"] += text
        scored, self._log_probs_held = self._log_probs_held, []
        if is_message:
            part["logprobs"] = part["logprobs"] + scored
        if text:
            yield self._event(f"{text_kind}.delta", content_index=0, delta=text, logprobs=scored)

    def _close_text(self, status: str) -> Iterator[Json]:
        if not self.items:
            return
        [part] = self.items[-1]["content"]
        scored = part.get("logprobs", [])
        yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=scored)
        yield self._event("content_part.done", content_index=0, part=part)
        yield self._done(status)

    def _call(self, call: Json) -> Iterator[Json]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield self._open("function_call", call_id=call["id"], name=name, arguments="")
        self.items[-1]["arguments"] = arguments
        yield self._event("function_call_arguments.delta", delta=arguments)
        yield self._event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._done("completed")

    def _open(self, kind: str, **fields: Any) -> Json:
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        item = {"type": kind, "id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        self.items.append(dict(item))
        return {"type": "response.output_item.added", "output_index": len(self.items) - 1, "item": item}

    def _done(self, status: str) -> Json:
        self.items[-1]["status"] = status
        return {
            "type": "response.output_item.done",
            "output_index": len(self.items) - 1,
            "item": self.items[-1],
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{kind}", **place, **fields}


def _as_chat(body: ResponsesBody) -> ChatBody:
    fields = body.model_dump(include=set(ConversationBody.model_fields))
    fields["stream_options"] = body.stream_options
    if form := body.text.get("format"):
        if not isinstance(form, dict):
            raise ApiError(400, "text: its format should be an object with a type.", "text")
        fields["response_format"] = {"type": form.get("type"), "json_schema": form}
    if isinstance(body.tool_choice, dict):
        fields["tool_choice"] = {"function": body.tool_choice}
    effort = body.reasoning.get("effort")
    fields["tools"] = list(map(_as_chat_tool, body.tools))
    return ChatBody.model_construct(
        None,
        **fields,
        messages=_messages(body),
        max_completion_tokens=body.max_output_tokens,
        logprobs=WITH_LOG_PROBS in body.include or bool(body.top_logprobs),
        reasoning_effort=None if effort is None else str(effort),
    )


def _as_chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function" or "name" not in tool:
        raise ApiError(
            400, 'tools: each is {"type": "function", "name": …}. The server runs none itself.', "tools"
        )
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _messages(body: ResponsesBody) -> list[Json]:
    """An answer's reasoning, text and calls are items of their own here, and one message to a chat template."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items: list[Json] = (
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    )
    answer: Json | None = None
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
            answer = None
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": item.get("content")})
            answer = None
        elif kind in ("message", "reasoning", "function_call"):
            if answer is None or (kind != "function_call" and answer["content"]):
                answer = {"role": "assistant", "content": ""}
                messages.append(answer)
            _add_to_answer(answer, kind, item)
        else:
            raise ApiError(400, f"input: an item of type {str(kind)[:40]!r} is not supported.", "input")
    return messages


def _add_to_answer(answer: Json, kind: str, item: Json) -> None:
    if kind == "message":
        answer["content"] = item.get("content")
    elif kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        answer.setdefault("tool_calls", []).append(
            {"id": item.get("call_id"), "type": "function", "function": function}
        )
    elif isinstance(parts := item.get("content"), list):
        answer["reasoning_content"] = "".join(
            str(part.get("text", "")) for part in parts if isinstance(part, dict)
        )
