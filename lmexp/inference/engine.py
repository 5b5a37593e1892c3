"""The one decoding loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.chat.turns import read_turns
from lmexp.data.records import BadRow, message_of
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.decoder import Decoder, TextDecoder
from lmexp.inference.sampling import Sampling
from lmexp.inference.speculation import Proposal
from lmexp.inference.text_stream import TextStream, Vocabulary
from lmexp.models.base import Cache, LanguageModel

MAX_SEQUENCES = 16  # decoded together
PREFILL_TOKENS = 512  # of each prompt at a time, which bounds the activations


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None  # None draws one from torch's global generator
    stop: Sequence[str] = ()
    audio: np.ndarray | None = field(default=None, compare=False)  # what a speech model hears


@dataclass
class Generation:
    """`finish_reason` is "stop" (an end token or a stop string), "length" or "context"."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # new ones only, an end token included
    finish_reason: str | None = None
    # Of a draft's tokens. Those that follow a rejected one count as neither.
    accepted: int = field(default=0, compare=False)
    rejected: int = field(default=0, compare=False)


def acceptance_rate(generations: Sequence[Generation]) -> float | None:
    """None if no token was proposed."""
    accepted = sum(generation.accepted for generation in generations)
    judged = accepted + sum(generation.rejected for generation in generations)
    return accepted / judged if judged else None


@dataclass(eq=False)
class DecodingLoop:
    """In each round the draft, if there is one, proposes tokens, and the target reads them in one pass."""

    target: Decoder
    vocabulary: Vocabulary
    draft: Decoder | None = None
    draft_length: int = 0

    def complete(self, requests: Sequence[Request]) -> list[Generation]:
        generations = {index: generation for index, _, generation in self.decode(requests)}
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

    @torch.inference_mode()
    def _decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, Generation]]:
        waiting = list(enumerate(requests))[::-1]
        active: dict[int, _Sequence] = {}
        while waiting or active:
            while waiting and len(active) < MAX_SEQUENCES:
                index, request = waiting.pop()
                active[index] = _Sequence(request, self.target, self.vocabulary)
            sequences = list(active.values())
            if self.draft:
                self._propose(self.draft, sequences)
            for index, sequence, logits in zip(
                list(active), sequences, self._advance(sequences), strict=True
            ):
                if sequence.cache.length < len(sequence.tokens):
                    continue  # its prompt has more to read
                for token in sequence.settle(logits):
                    yield index, sequence.append(token), sequence.generation
                    if sequence.generation.finish_reason:
                        del active[index]
                        break

    def _advance(self, sequences: list["_Sequence"]) -> Sequence[Tensor]:
        """The target's logits after each one's last token, and after every token proposed for it."""
        return self.target.read(
            [each.unread(each.cache)[:PREFILL_TOKENS] + each.proposal.tokens for each in sequences],
            [each.cache for each in sequences],
            [1 + len(each.proposal.tokens) for each in sequences],
        )

    def _propose(self, draft: Decoder, sequences: list["_Sequence"]) -> None:
        """The draft joins in after the first token, which it therefore never delays."""
        limits = {
            each: min(
                self.draft_length,
                each.capacity - len(each.tokens) - 1,  # the target adds a token of its own
                self.target.lookahead(len(each.tokens)),
                draft.lookahead(len(each.tokens)),
            )
            for each in sequences
            if each.generation.token_ids
        }
        proposing = [each for each, limit in limits.items() if limit > 0]
        caches = {each: each.cache_of(draft) for each in proposing}
        while proposing:
            unread = [each.proposal.tokens[-1:] or each.unread(caches[each]) for each in proposing]
            logits = draft.read(unread, [caches[each] for each in proposing], [1] * len(proposing))
            for each, [row] in zip(proposing, logits, strict=True):
                each.proposal.extend(row)
            proposing = [
                each
                for each in proposing
                if len(each.proposal.tokens) < limits[each] and each.proposal.tokens[-1] not in each.stop_ids
            ]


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
        self.tokenizer = tokenizer
        drafter = TextDecoder(draft.to(self.model.device).eval(), tokenizer, "draft") if draft else None
        super().__init__(TextDecoder(self.model, tokenizer), tokenizer, drafter, draft_length)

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
    ) -> Any:
        """The new text, a list of texts for a list of prompts, or with `stream` an iterator of pieces.

        With `chat`, each prompt is a user's turn in the model's chat template.
        """
        is_single = isinstance(prompt, str)
        prompts = [self.encode(text, chat) for text in ([prompt] if isinstance(prompt, str) else prompt)]
        sampling = Sampling.of(temperature, top_p, top_k, repetition_penalty, min_p)
        stops = [stop] if isinstance(stop, str) else stop
        return self._texts(
            [Request(each, max_new_tokens, sampling, seed, stops) for each in prompts], is_single, stream
        )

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
    ) -> Any:
        """The assistant's next answer to messages such as {"role": "user", "content": "Hi"}."""
        prompt = self.encode_chat(messages, tools)
        sampling = Sampling.of(temperature, top_p, top_k, repetition_penalty, min_p)
        stops = [stop] if isinstance(stop, str) else stop
        return self._texts([Request(prompt, max_new_tokens, sampling, seed, stops)], True, stream)

    def _texts(self, requests: list[Request], is_single: bool, stream: bool) -> Any:
        if stream:
            if not is_single:
                raise UserError("stream=True takes one prompt, not a list.")
            return (piece for _, piece, _ in self.decode(requests) if piece)
        texts = [generation.text for generation in self.complete(requests)]
        return texts[0] if is_single else texts

    def encode(self, prompt: str, chat: bool = False, system: str | None = None) -> list[int]:
        if chat:
            return self.encode_chat([{"role": "user", "content": prompt}], system=system)
        return self.tokenizer.encode(prompt) or [self.tokenizer.start_id]

    def encode_chat(
        self,
        messages: Sequence[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        system: str | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next answer. Messages are read as those of training data are."""
        try:
            if not messages:
                raise BadRow("there is none")
            turns = read_turns([{"role": "system", "content": system}] * bool(system) + list(messages), {})
        except BadRow as error:
            raise UserError(
                f'chat takes a list of messages, as in [{{"role": "user", "content": "Hi"}}]: {error}.'
            ) from None
        return self.tokenizer.template.encode_prompt([message_of(turn) for turn in turns], {"tools": tools})


def prefilled(decoder: Decoder, request: Request, tokens: Sequence[int], capacity: int) -> Cache:
    """A new cache that has read `tokens`."""
    cache = decoder.new_cache(request.prompt, request.audio, capacity)
    for start in range(0, len(tokens), PREFILL_TOKENS):
        decoder.read([list(tokens[start : start + PREFILL_TOKENS])], [cache], [1])
    return cache


class _Sequence:
    """One request while it is decoded. Its own caches and generator keep it apart from its neighbours."""

    def __init__(self, request: Request, target: Decoder, vocabulary: Vocabulary) -> None:
        self.request, self.generation, self.tokens = request, Generation(), list(request.prompt)
        self.capacity = min(len(request.prompt) + request.max_new_tokens, target.context)
        self.cache = target.new_cache(request.prompt, request.audio, self.capacity)
        self.draft_cache: Cache | None = None
        seed = int(torch.randint(2**62, ())) if request.seed is None else request.seed
        self.proposal = Proposal(request.sampling, torch.Generator().manual_seed(seed), self.tokens)
        self.stream, self.stop_ids = TextStream(vocabulary, request.prompt, request.stop), vocabulary.stop_ids

    def unread(self, cache: Cache) -> list[int]:
        return self.tokens[cache.length :]

    def cache_of(self, draft: Decoder) -> Cache:
        if self.draft_cache is None:
            self.draft_cache = prefilled(draft, self.request, self.tokens[:-1], self.capacity)
        return self.draft_cache

    def settle(self, logits: Tensor) -> list[int]:
        """This round's new tokens. The caches forget what was proposed in vain."""
        proposal, tokens = self.proposal, self.proposal.verify(logits)
        accepted = len(tokens) - 1
        self.generation.accepted += accepted
        if accepted < len(proposal.tokens):
            assert self.draft_cache is not None
            self.generation.rejected += 1
            self.cache.crop(len(self.tokens) + accepted)
            self.draft_cache.crop(len(self.tokens) + accepted)
        self.proposal = Proposal(proposal.sampling, proposal.generator, self.tokens)
        return tokens

    def append(self, token: int) -> str:
        generation = self.generation
        generation.token_ids.append(token)
        self.tokens.append(token)
        ended, full = token in self.stop_ids, len(self.tokens) == self.capacity
        piece = self.stream.push([] if ended else [token], last=ended or full)
        generation.text += piece
        if ended or self.stream.stopped:
            generation.finish_reason = "stop"
        elif full:
            asked = len(generation.token_ids) == self.request.max_new_tokens
            generation.finish_reason = "length" if asked else "context"
        return piece
