"""Generating from prompts and conversations, and scoring continuations."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lmexp.checks import UserError, listed
from lmexp.data.chat.turns import read_turns
from lmexp.data.records import BadRow, message_of, with_system
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.admission import MAX_SEQUENCES
from lmexp.inference.decoder import Decoder, TextDecoder
from lmexp.inference.decoding import Decoding
from lmexp.inference.grammars import Grammar, Grammars, Schema
from lmexp.inference.likelihood import Likelihood, encode_pair, log_likelihoods
from lmexp.inference.reasoning import ReasoningFilter, opens_reasoning, split_reasoning
from lmexp.inference.requests import Generation, Request, samples_of
from lmexp.inference.running_batch import RunningBatch
from lmexp.inference.sampling import Sampling
from lmexp.inference.text_stream import Vocabulary
from lmexp.models.base import LanguageModel
from lmexp.tracking import console

WARM_UP_TOKENS = 3


@dataclass(eq=False)
class DecodingLoop:
    """Decodes a list of requests to their ends."""

    target: Decoder
    vocabulary: Vocabulary
    draft: Decoder | None = None
    draft_length: int = 0

    def new_batch(self, prefixes: bool | None = None) -> RunningBatch:
        """With `prefixes`, it keeps the caches of finished sequences for prompts that start alike."""
        return RunningBatch(self.target, self.vocabulary, self.draft, self.draft_length, bool(prefixes))

    def complete(self, requests: Sequence[Request], label: str | None = None) -> list[Generation]:
        """With a `label`, it shows its progress."""
        finished = ((index, each) for index, _, each in self.decode(requests) if each.finish_reason)
        generations = dict(console.track(finished, label, len(requests)) if label else finished)
        return [generations[index] for index in range(len(requests))]

    def decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, Generation]]:
        """For each new token: the request's index, the text that it adds, and the generation so far."""
        for request in requests:  # now, not when the iterator is first read
            self.check(request)
        return self._decode(requests)

    def check(self, request: Request) -> None:
        if len(request.prompt) >= self.target.context:
            raise UserError(
                f"The prompt has {len(request.prompt)} tokens, which leaves no room in the "
                f"{self.target.role}'s context of {self.target.context}. Shorten it."
            )
        if request.max_new_tokens < 1 or not all(request.stop):
            raise UserError("max_new_tokens must be at least 1, and a stop string must not be empty.")

    def _decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, Generation]]:
        unasked, batch = deque(enumerate(requests)), self.new_batch()
        indices: dict[Decoding, int] = {}
        try:
            while unasked or len(batch):
                while unasked and len(batch) < 2 * MAX_SEQUENCES:
                    index, request = unasked.popleft()
                    indices[batch.add(request)] = index
                for sequence, piece in batch.step():
                    index = indices.pop(sequence) if sequence.generation.finish_reason else indices[sequence]
                    yield index, piece, sequence.generation
        finally:  # the reader may stop early
            batch.clear()


class InferenceEngine(DecodingLoop):
    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        device: str | torch.device | None = None,
        *,
        draft: LanguageModel | None = None,
        draft_length: int = 3,
    ) -> None:
        """The models are moved to `device`, if one is given, and put in eval mode.

        A `draft` proposes `draft_length` tokens at a time. That changes the speed, never what greedy decoding
        gives or what sampling draws from.
        """
        if draft_length < 1:
            raise UserError(f"draft_length must be at least 1, not {draft_length}.")
        self.model = (model if device is None else model.to(device)).eval()
        self.tokenizer, self.grammars = tokenizer, Grammars(tokenizer)
        pools = 2 if draft else 1
        drafter = (
            TextDecoder(draft.to(self.model.device).eval(), tokenizer, "draft", pools) if draft else None
        )
        super().__init__(TextDecoder(self.model, tokenizer, pools=pools), tokenizer, drafter, draft_length)

    def generate(
        self,
        prompt: str | Sequence[str],
        max_new_tokens: int = 50,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = 50,
        stream: bool = False,
        *,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        chat: bool = False,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        n: int | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """The new text, a list of texts for a list of prompts, or with `stream` an iterator of pieces.

        With `chat`, each prompt is a user's turn in the model's chat template. With `n`, a prompt gets a list of
        that many texts. With a JSON `schema`, a text follows it, and comes without the model's reasoning.
        """
        prompts = [self.encode(text, chat) for text in listed(prompt)]
        sampling = Sampling.of(temperature, top_p, top_k, repetition_penalty, min_p)
        grammar = self.grammar_for(schema, stop)
        requests = [
            Request(each, max_new_tokens, sampling, seed, listed(stop), grammar=grammar) for each in prompts
        ]
        return self._texts(requests, isinstance(prompt, str), stream, n)

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        max_new_tokens: int = 50,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = 50,
        stream: bool = False,
        *,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        tools: list[dict[str, Any]] | None = None,
        n: int | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """The assistant's next answer to messages such as {"role": "user", "content": "Hi"}."""
        prompt = self.encode_chat(messages, tools)
        sampling = Sampling.of(temperature, top_p, top_k, repetition_penalty, min_p)
        request = Request(
            prompt, max_new_tokens, sampling, seed, listed(stop), grammar=self.grammar_for(schema, stop)
        )
        return self._texts([request], True, stream, n)

    def grammar_for(self, schema: Schema | None, stop: str | Sequence[str] = ()) -> Grammar | None:
        if schema is None:
            return None
        if stop:
            raise UserError(
                "A stop string could cut the JSON short. Drop it: an answer ends where its schema does."
            )
        return self.grammars.compile(schema)

    def log_likelihood(self, pairs: Iterable[tuple[str, str]]) -> list[Likelihood]:
        """For each (context, continuation): its log-probability, and whether greedy decoding gives it."""
        pairs = list(pairs)
        if not all(
            isinstance(pair, tuple | list) and [type(text) for text in pair] == [str, str] for pair in pairs
        ):
            raise UserError(
                'log_likelihood takes a list of pairs, as in [("The capital of France is", " Paris")].'
            )
        return log_likelihoods(self.model, [encode_pair(self.tokenizer, *pair) for pair in pairs])

    def _texts(self, requests: list[Request], is_single: bool, stream: bool, n: int | None) -> Any:
        if n is not None and not (isinstance(n, int) and n >= 1):
            raise UserError(f"n must be a whole number of at least 1, not {n!r}.")
        if stream:
            if not is_single or n is not None:
                raise UserError("stream=True takes one prompt, not a list, and no n.")
            return filter(None, self._pieces(requests[0], self.decode(requests)))
        samples = [sample for request in requests for sample in samples_of(request, n or 1)]
        generations = self.complete(samples)
        for request, generation in zip(samples, generations, strict=True):
            if _warn_if_cut_off(request, generation):
                break
        texts: list[Any] = [
            split_reasoning(self.tokenizer, request.prompt, each.text)[1] if request.grammar else each.text
            for request, each in zip(samples, generations, strict=True)
        ]
        if n is not None:
            texts = [texts[start : start + n] for start in range(0, len(texts), n)]
        return texts[0] if is_single else texts

    def _pieces(self, request: Request, stream: Iterator[tuple[int, str, Generation]]) -> Iterator[str]:
        reasoning = ReasoningFilter(opens_reasoning(self.tokenizer, request.prompt))
        for _, piece, generation in stream:
            _warn_if_cut_off(request, generation)
            yield reasoning.push(piece, bool(generation.finish_reason))[1] if request.grammar else piece

    def encode(self, prompt: str, chat: bool = False, system: str | None = None) -> list[int]:
        if chat:
            return self.encode_chat([{"role": "user", "content": prompt}], system=system)
        return self.tokenizer.encode(prompt) or [self.tokenizer.start_id]

    def encode_chat(
        self,
        messages: Sequence[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        system: str | None = None,
        template_args: dict[str, Any] | None = None,
        continues: bool = False,
    ) -> list[int]:
        """The prompt for the assistant's next answer, or one that `continues` the last message.

        Messages are read as those of training data are.
        """
        try:
            if not messages:
                raise BadRow("there is none")
            turns = with_system(read_turns(list(messages), {}), system)
        except BadRow as error:
            raise UserError(
                f'chat takes a list of messages, as in [{{"role": "user", "content": "Hi"}}]: {error}.'
            ) from None
        template, arguments = self.tokenizer.template, {**(template_args or {}), "tools": tools}
        render = template.continued_text if continues else template.prompt_text
        return template.encode([render([message_of(turn) for turn in turns], arguments)])[0]


def _warn_if_cut_off(request: Request, generation: Generation) -> bool:
    """A caller that gets only the text could not tell."""
    is_cut_off = request.grammar is not None and generation.finish_reason in ("length", "context")
    if is_cut_off:
        console.warn("An answer was cut off before its JSON was complete. Raise max_new_tokens.")
    return is_cut_off


def warm_up(engine: InferenceEngine, token: int, sampling: Sampling) -> None:
    """Loads the kernels, so that no timing and no first request includes that."""
    engine.complete([Request([token], WARM_UP_TOKENS, sampling)])
