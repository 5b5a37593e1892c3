"""A model on the server: from the body of a request to what the decoding loop takes."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lmexp.checks import UserError
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.grammars import Calls, Grammar
from lmexp.inference.requests import Request, samples_of
from lmexp.inference.sampling import Sampling
from lmexp.serving.errors import ApiError
from lmexp.serving.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, Json
from lmexp.serving.tool_calls import with_readable_calls
from lmexp.tracking import console

MAX_PROMPT_TOKENS = 32768  # for a model whose context is longer, or has no end
PROBE_TOOL = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    engine: InferenceEngine
    sampling: Sampling  # for what a request leaves open
    max_new_tokens: int
    system: str | None = None
    _warned: set[str] = field(default_factory=set)

    def chat_requests(self, body: ChatBody) -> list[Request]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        if not (body.add_generation_prompt or body.continue_final_message):
            message = "add_generation_prompt: false needs continue_final_message: true."
            raise ApiError(400, message, "add_generation_prompt")
        with _refused_as("messages"):
            prompt = self._chat_prompt(body)
        self._check_length(len(prompt), "messages")
        top = (body.top_logprobs or 0) if body.logprobs else None
        grammar = self._grammar(body, self._calls(body))
        if grammar and body.continue_final_message:
            message = "continue_final_message cannot go with a schema, which holds for a whole answer."
            raise ApiError(400, message, "continue_final_message")
        length = body.max_completion_tokens or body.max_tokens
        return self._samples(
            body, Request(prompt, length or 0, self.sampling, top_log_probs=top, grammar=grammar)
        )

    def completion_requests(self, body: CompletionBody) -> list[Request]:
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise ApiError(
                400, f"A request can have {MAX_CHOICES} answers: its prompts times n. Split it.", "prompt"
            )
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens: 0 needs echo: true.", "max_tokens")
        prompts = [self.engine.encode(each) if isinstance(each, str) else each for each in body.prompts]
        for prompt in prompts:
            self._check_length(len(prompt), "prompt")
            if not prompt:
                raise ApiError(400, "prompt: it needs at least one token.", "prompt")
            self._check_ids(prompt, "prompt")
        length = 1 if body.max_tokens == 0 else body.max_tokens  # that one token is left out of the reply
        options: dict[str, Any] = {
            "top_log_probs": body.logprobs,
            "scores_prompt": body.echo and body.logprobs is not None,
            "grammar": self._grammar(body, None),
        }
        return self._samples(
            body, *(Request(each, length or 0, self.sampling, **options) for each in prompts)
        )

    def _samples(self, body: Body, *requests: Request) -> list[Request]:
        """`n` of each, with the body's settings. A length of 0 stands for the server's own."""
        sampling = body.sampling(self.sampling)
        self._check_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        seed = secrets.randbits(62) if body.seed is None else body.seed
        samples = []
        for request in requests:
            length = min(request.max_new_tokens or self.max_new_tokens, self.max_new_tokens)
            first = replace(request, max_new_tokens=length, sampling=sampling, seed=seed, stop=body.stop)
            samples += samples_of(first, body.n)
        return samples

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        messages, tools = with_readable_calls(body.messages), body.tools if body.functions else None
        system = self.system
        if tools and not self._shows_tools:
            if body.must_call:
                messages, system = (
                    _with_tools_described(messages, list(body.functions.values()), system),
                    None,
                )
            elif "tools" not in self._warned:  # some programs send theirs with every chat
                self._warned.add("tools")
                console.warn(
                    f"The chat template of {self.name} has no place for tools, so it answers without them."
                )
            tools = None
        return self.engine.encode_chat(
            messages, tools, system, body.template_args, body.continue_final_message
        )

    @cached_property
    def _shows_tools(self) -> bool:
        question, tool = [{"role": "user", "content": "Hi"}], {"type": "function", "function": PROBE_TOOL}
        return self.engine.encode_chat(question, [tool]) != self.engine.encode_chat(question)

    def _calls(self, body: ChatBody) -> Calls | None:
        """None where any calls that the model makes are left to it."""
        functions = body.functions
        is_strict = any(function.get("strict") for function in functions.values())
        may_call = functions and self._shows_tools and (is_strict or body.answer_schema is not None)
        if not (body.must_call or may_call):
            return None
        parameters = {name: function.get("parameters") or {} for name, function in functions.items()}
        if not all(isinstance(each, dict) for each in parameters.values()):
            raise ApiError(400, "tools: a function's parameters should be a JSON Schema.", "tools")
        if not body.must_call:  # a client marks a tool as not strict if its schema could not be enforced
            parameters = {
                name: each if functions[name].get("strict") else {} for name, each in parameters.items()
            }
        is_single = not body.parallel_tool_calls or isinstance(body.tool_choice, dict)
        return Calls(parameters, body.must_call, is_single)

    def _grammar(self, body: Body, calls: Calls | None) -> Grammar | None:
        schema = body.answer_schema
        if body.stop and (schema is not None or (calls and calls.is_required)):
            raise ApiError(
                400, "stop could cut the JSON short. Leave it out: the schema ends the answer.", "stop"
            )
        with _refused_as("response_format"):
            grammar = self.engine.grammar_for(schema)
        with _refused_as("tools"):
            return self.engine.grammars.compile(schema, calls) if calls else grammar

    def _check_ids(self, ids: list[int], param: str) -> None:
        known = len(self.engine.tokenizer)
        if ids and (min(ids) < 0 or max(ids) >= known):
            raise ApiError(400, f"{param}: it takes ids from 0 to {known - 1}.", param)

    def _check_length(self, tokens: int, param: str) -> None:
        limit = min(self.engine.target.context - 1, MAX_PROMPT_TOKENS)
        if tokens > limit:
            message = f"The prompt has {tokens:,} tokens, and {self.name} takes up to {limit:,}. Shorten it."
            raise ApiError(400, message, param, "context_length_exceeded")


def _with_tools_described(messages: list[Json], functions: list[Json], system: str | None) -> list[Json]:
    """In the system turn, for a model that has to call one and whose template would not show them."""
    described = "Answer with a call of one of these tools: " + json.dumps(functions, ensure_ascii=False)
    if messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": "\n\n".join(filter(None, [system, described]))}, *messages]
    own = messages[0].get("content")
    return [
        messages[0] | {"content": [*(own if isinstance(own, list) else [own]), "\n\n" + described]},
        *messages[1:],
    ]


@contextmanager
def _refused_as(param: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ApiError(400, str(error), param) from None
