"""A model on the server: from the body of a request to what the decoding loop takes."""

import secrets
from dataclasses import dataclass

from lmexp.checks import UserError
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.runtime.seeds import derive_seed
from lmexp.serving.errors import ApiError
from lmexp.serving.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody

MAX_PROMPT_TOKENS = 32768  # for a model whose context is longer, or has no end


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    engine: InferenceEngine
    sampling: Sampling  # for what a request leaves open
    max_new_tokens: int
    system: str | None = None

    def chat_requests(self, body: ChatBody) -> list[Request]:
        tools = body.tools if body.tool_names else None
        try:
            prompt = self.engine.encode_chat(body.messages, tools, self.system)
            without_tools = self.engine.encode_chat(body.messages, None, self.system) if tools else None
        except UserError as error:
            raise ApiError(400, str(error), "messages") from None
        if prompt == without_tools:
            raise ApiError(
                400, f"The chat template of {self.name} has no place for tools. Leave them out.", "tools"
            )
        if body.top_logprobs is not None and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        self._check_length(prompt, "messages")
        top = (body.top_logprobs or 0) if body.logprobs else None
        return self._requests(body, [prompt], body.max_completion_tokens or body.max_tokens, top)

    def completion_requests(self, body: CompletionBody) -> list[Request]:
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise ApiError(
                400, f"A request can have {MAX_CHOICES} answers: its prompts times n. Split it.", "prompt"
            )
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens: 0 needs echo: true.", "max_tokens")
        prompts = [self.engine.encode(each) if isinstance(each, str) else each for each in body.prompts]
        known = len(self.engine.tokenizer)
        for prompt in prompts:
            if not prompt or min(prompt) < 0 or max(prompt) >= known:
                raise ApiError(
                    400, f"prompt: it needs at least one token, and ids from 0 to {known - 1}.", "prompt"
                )
            self._check_length(prompt, "prompt")
        length = 1 if body.max_tokens == 0 else body.max_tokens  # that one token is left out of the reply
        return self._requests(body, prompts, length, body.logprobs, body.echo and body.logprobs is not None)

    def _check_length(self, prompt: list[int], param: str) -> None:
        limit = min(self.engine.target.context - 1, MAX_PROMPT_TOKENS)
        if len(prompt) > limit:
            message = (
                f"The prompt has {len(prompt):,} tokens, and {self.name} takes up to {limit:,}. Shorten it."
            )
            raise ApiError(400, message, param, "context_length_exceeded")

    def _requests(
        self,
        body: Body,
        prompts: list[list[int]],
        length: int | None,
        top: int | None,
        scores_prompt: bool = False,
    ) -> list[Request]:
        """`n` for each prompt. The first has the seed itself, as `engine.generate` would."""
        length = min(length or self.max_new_tokens, self.max_new_tokens)
        first = secrets.randbits(62) if body.seed is None else body.seed
        seeds = [first, *(derive_seed(first, "choice", index) for index in range(1, body.n))]
        sampling = body.sampling(self.sampling)
        return [
            Request(prompt, length, sampling, seed, body.stop, top_log_probs=top, scores_prompt=scores_prompt)
            for prompt in prompts
            for seed in seeds
        ]
