"""From tokens to OpenAI's replies. A whole reply is its stream's chunks put together, so the two cannot differ."""

import itertools
import secrets
import time
from collections.abc import Sequence

from lmexp.data.chat.messages import END_THINK, THINK
from lmexp.inference.reasoning import ReasoningFilter, opens_reasoning
from lmexp.inference.requests import Request, TokenScore
from lmexp.serving.errors import ApiError
from lmexp.serving.protocol import Body, ChatBody, CompletionBody, Json
from lmexp.serving.scheduler import Token
from lmexp.serving.served import Served
from lmexp.serving.tool_calls import ToolCallFilter

Scored = tuple[TokenScore, list[int]]  # a token's score, and the token before it
Row = tuple[str, float | None, Json | None]  # a token's text and log-probability, and the likeliest ones
FINISH_REASONS = {"stop": "stop", "length": "length", "context": "length"}
LOWEST_LOG_PROB = -9999.0  # JSON has no infinity


class Reply:
    prefix: str  # of its id
    kind: str
    chunk_kind: str
    last_event = "data: [DONE]\n\n"

    def __init__(self, served: Served, body: Body, requests: Sequence[Request]) -> None:
        self.served, self.body, self.requests = served, body, requests
        self.tokenizer = served.engine.tokenizer
        reply_id = f"{self.prefix}-{secrets.token_hex(12)}"
        self.head = {"id": reply_id, "created": int(time.time()), "model": served.name}
        self.parts: list[list[Json]] = [[] for _ in requests]
        self.new_tokens = self.reused_tokens = 0

    def add(self, token: Token) -> list[Json]:
        """The events of a stream for this token, if it has anything to tell."""
        self.new_tokens += 1
        if token.place == 0 and token.choice % self.body.n == 0:
            self.reused_tokens += token.generation.reused
        part = self._part(token, FINISH_REASONS.get(token.finish_reason or ""))
        if part is None:
            return []
        self.parts[token.choice].append(part)
        return [self.head | {"object": self.chunk_kind, "choices": [{"index": token.choice, **part}]}]

    def closing_events(self) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [self.head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}]

    def error_event(self, error: ApiError) -> Json:
        return error.body()

    def whole(self) -> Json:
        choices = []
        for index, parts in enumerate(self.parts):
            scored = [part["logprobs"] for part in parts if part["logprobs"]]
            logprobs = None
            if scored:
                logprobs = {key: [entry for each in scored for entry in each[key]] for key in scored[0]}
            ending = {"logprobs": logprobs, "finish_reason": parts[-1]["finish_reason"]}
            choices.append({"index": index, **self._joined(parts), **ending})
        return self.head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def _part(self, token: Token, reason: str | None) -> Json | None:
        raise NotImplementedError

    def _joined(self, parts: list[Json]) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.requests[:: self.body.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reused_tokens},
        }

    def _spelling(self, token: int, before: Sequence[int]) -> str:
        """After the token before it, since some tokenizers drop a space at the start."""
        context = self.tokenizer.decode(before, False)
        joined = self.tokenizer.decode([*before, token], False)
        return joined[len(context) :] if joined.startswith(context) else self.tokenizer.decode([token], False)

    def _scored(self, token: Token) -> list[Scored]:
        """Empty unless the request asks for log-probabilities."""
        ids, scores = token.generation.token_ids, token.generation.scores
        before = ids[token.place - 1] if token.place else self.requests[token.choice].prompt[-1]
        return [(scores[token.place], [before])] if scores else []


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, body: ChatBody) -> None:
        super().__init__(served, body, served.chat_requests(body))
        self.most_calls = None if body.parallel_tool_calls else 1
        # JSON without tags is the answer itself, where a schema allows one.
        takes_bare_json = body.must_call or body.answer_schema is None
        self.filters = [ToolCallFilter(body.functions, takes_bare_json) for _ in self.requests]
        is_open = opens_reasoning(self.tokenizer, self.requests[0].prompt)
        if body.continue_final_message and isinstance(start := body.messages[-1].get("content"), str):
            is_open = is_open or (start.lstrip().startswith(THINK) and END_THINK not in start)
        self.reasonings = [ReasoningFilter(is_open) for _ in self.requests]
        self.reasoning_tokens = 0

    def _part(self, token: Token, reason: str | None) -> Json | None:
        thought, answer = self.reasonings[token.choice].push(token.piece, last=bool(reason))
        text = self.filters[token.choice].push(answer)
        delta: Json = {} if token.place else {"role": "assistant"}
        if thought:
            delta["reasoning_content"] = thought
            self.reasoning_tokens = token.place + 1
        if reason:
            rest, calls = self.filters[token.choice].finish()
            text += rest
            if calls:
                delta["tool_calls"] = [
                    {"index": index, **call} for index, call in enumerate(calls[: self.most_calls])
                ]
                reason = "tool_calls" if reason == "stop" else reason
        entries = [self._log_probs(*each) for each in self._scored(token)]
        if not (text or delta or reason or entries):
            return None
        logprobs = {"content": entries} if entries else None
        return {"delta": delta | {"content": text}, "logprobs": logprobs, "finish_reason": reason}

    def _log_probs(self, score: TokenScore, before: list[int]) -> Json:
        def entry(token: int, log_prob: float) -> Json:
            text = self._spelling(token, before)
            encoded = b"" if token in self.tokenizer.stop_ids else text.encode()  # no part of the content
            if "\ufffd" in self.tokenizer.decode([token], False):  # it holds a part of a character
                encoded = self.served.engine.grammars.vocabulary.decode_bytes([token])
                text = encoded.decode(errors="replace")
            return {"token": text, "logprob": _finite(log_prob), "bytes": list(encoded)}

        likeliest = [entry(*each) for each in score.likeliest.items()]
        return entry(score.token, score.log_prob) | {"top_logprobs": likeliest}

    def _joined(self, parts: list[Json]) -> Json:
        text = "".join(part["delta"]["content"] for part in parts)
        message: Json = {"role": "assistant", "content": text}
        if thought := "".join(part["delta"].get("reasoning_content", "") for part in parts):
            message["reasoning_content"] = thought
        if calls := parts[-1]["delta"].get("tool_calls"):
            unnumbered = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": text or None, "tool_calls": unnumbered}
        return {"message": message}


class CompletionReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, served: Served, body: CompletionBody) -> None:
        super().__init__(served, body, served.completion_requests(body))
        self.offsets = [0] * len(self.requests)
        self._echoes: dict[int, list[Row]] = {}  # by prompt, for all of its samples

    def _part(self, token: Token, reason: str | None) -> Json | None:
        text, scored = token.piece, self._scored(token)
        if self.body.max_tokens == 0:
            text, reason, scored = "", "length", []
            self.new_tokens -= 1
        is_echo = self.body.echo and token.place == 0
        if is_echo:
            given = self.body.prompts[token.choice // self.body.n]
            text = (given if isinstance(given, str) else self.tokenizer.decode(given, False)) + text
        if not (text or reason or scored):
            return None
        logprobs = None if self.body.logprobs is None else self._log_probs(token, scored, is_echo)
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _log_probs(self, token: Token, scored: list[Scored], is_echo: bool) -> Json:
        rows = [*(self._echo(token) if is_echo else ()), *itertools.starmap(self._row, scored)]
        lengths = (len(text) for text, _, _ in rows)
        *offsets, end = itertools.accumulate(lengths, initial=self.offsets[token.choice])
        self.offsets[token.choice] = end
        names = ("tokens", "token_logprobs", "top_logprobs")
        columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
        return columns | {"text_offset": offsets}

    def _echo(self, token: Token) -> list[Row]:
        index, prompt = token.choice // self.body.n, self.requests[token.choice].prompt
        if index not in self._echoes:
            rows: list[Row] = []
            # A start token that the tokenizer added is not part of the text, so it gets no row.
            if not (isinstance(self.body.prompts[index], str) and self.tokenizer.encode("")):
                rows.append((self._spelling(prompt[0], []), None, None))
            scored = zip(token.generation.prompt_scores, prompt, strict=False)
            self._echoes[index] = rows + [self._row(score, [before]) for score, before in scored]
        return self._echoes[index]

    def _row(self, score: TokenScore, before: list[int]) -> Row:
        top: Json = {}
        for each, log_prob in [*score.likeliest.items(), (score.token, score.log_prob)]:
            top.setdefault(self._spelling(each, before), _finite(log_prob))  # of two alike, the likelier
        return self._spelling(score.token, before), _finite(score.log_prob), top

    def _joined(self, parts: list[Json]) -> Json:
        return {"text": "".join(part["text"] for part in parts)}


def _finite(log_prob: float) -> float:
    return max(log_prob, LOWEST_LOG_PROB)
