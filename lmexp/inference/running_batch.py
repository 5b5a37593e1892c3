"""The one decoding loop. Requests join and leave it between any two rounds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.inference.decoder import Decoder, NotFinite
from lmexp.inference.prefixes import KeptPrefixes
from lmexp.inference.requests import Generation, Request, token_scores
from lmexp.inference.speculation import Proposal
from lmexp.inference.text_stream import TextStream, Vocabulary
from lmexp.models.base import Cache

MAX_SEQUENCES = 16  # decoded together
PREFILL_TOKENS = 512  # of each prompt at a time, which bounds the activations
SCORED_TOKENS = 64  # of a prompt that is scored, since each gets a row of logits


class Decoding:
    """One request while it is decoded. Its own caches and generator keep it apart from its neighbours."""

    def __init__(self, request: Request, cache: Cache, capacity: int, vocabulary: Vocabulary) -> None:
        self.request, self.cache, self.capacity = request, cache, capacity
        self.generation = Generation(reused=cache.length)
        self.tokens = list(request.prompt)
        self.draft_cache: Cache | None = None
        seed = int(torch.randint(2**62, ())) if request.seed is None else request.seed
        self.proposal = Proposal(request.sampling, torch.Generator().manual_seed(seed), self.tokens)
        self.stream, self.stop_ids = TextStream(vocabulary, request.prompt, request.stop), vocabulary.stop_ids

    def unread(self, cache: Cache) -> list[int]:
        return self.tokens[cache.length :]

    def next_input(self) -> tuple[list[int], int]:
        """What the target reads in this round, and after how many of those tokens it gives logits."""
        if self._is_scoring_prompt:
            tokens = self.unread(self.cache)[:SCORED_TOKENS]
            return tokens, len(tokens)
        return self.unread(self.cache)[:PREFILL_TOKENS] + self.proposal.tokens, 1 + len(self.proposal.tokens)

    def cache_of(self, draft: Decoder) -> Cache:
        if self.draft_cache is None:
            self.draft_cache = prefilled(draft, self.request, self.tokens[:-1], self.capacity)
        return self.draft_cache

    def advance(self, logits: Tensor) -> Iterator[str]:
        """Takes the target's logits. Returns the text of each new token; none while the prompt has more to read."""
        generation, top, read = self.generation, self.request.top_log_probs, self.cache.length
        if self._is_scoring_prompt:
            following = self.tokens[read - len(logits) + 1 : read + 1]
            generation.prompt_scores += token_scores(logits, following, top or 0)
            logits = logits[-1:]
        if read < len(self.tokens):
            return
        for row, token in enumerate(self._verify_proposal(logits)):
            if top is not None:
                generation.scores += token_scores(logits[row:], [token], top)
            yield self._append(token)
            if generation.finish_reason:
                return

    @property
    def _is_scoring_prompt(self) -> bool:
        return self.request.scores_prompt and not self.generation.token_ids

    def _verify_proposal(self, logits: Tensor) -> list[int]:
        """Returns this round's new tokens, and crops the rejected draft tokens from both caches."""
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

    def _append(self, token: int) -> str:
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


def _raise(sequence: Decoding, error: UserError) -> None:
    raise error


@dataclass(eq=False)
class RunningBatch:
    """In each round the draft, if there is one, proposes tokens, and the target reads them in one pass."""

    target: Decoder
    vocabulary: Vocabulary
    draft: Decoder | None = None
    draft_length: int = 0
    prefixes: KeptPrefixes | None = None
    sequences: list[Decoding] = field(default_factory=list)

    @property
    def has_room(self) -> bool:
        return len(self.sequences) < MAX_SEQUENCES

    @torch.inference_mode()
    def add(self, request: Request) -> Decoding:
        capacity = min(len(request.prompt) + request.max_new_tokens, self.target.context)
        cache = None
        if self.prefixes and not request.scores_prompt:
            cache = self.prefixes.start_of(request.prompt, capacity)
        cache = cache or self.target.new_cache(request.prompt, request.audio, capacity)
        self.sequences.append(Decoding(request, cache, capacity, self.vocabulary))
        return self.sequences[-1]

    @torch.inference_mode()
    def remove(self, sequence: Decoding) -> None:
        self.sequences.remove(sequence)
        if self.prefixes and not sequence.request.scores_prompt:
            self.prefixes.keep(sequence.tokens, sequence.cache)

    @torch.inference_mode()
    def step(
        self, on_failure: Callable[[Decoding, UserError], None] = _raise
    ) -> Iterator[tuple[Decoding, str]]:
        """One round: for each new token, its sequence and the text that it adds. A finished sequence leaves."""
        sequences = list(self.sequences)
        if self.draft:
            self._propose(self.draft, sequences)
        tokens, wanted = zip(*(each.next_input() for each in sequences), strict=True)
        logits: Sequence[Tensor | None]
        try:
            logits = self.target.read(tokens, [each.cache for each in sequences], wanted)
        except NotFinite as error:
            logits = error.logits
            for each, rows in zip(sequences, logits, strict=True):
                if rows is None:
                    self.sequences.remove(each)
                    on_failure(each, error)
        for each, rows in zip(sequences, logits, strict=True):
            if rows is None:
                continue
            for piece in each.advance(rows):
                yield each, piece
            if each.generation.finish_reason:
                self.remove(each)

    def _propose(self, draft: Decoder, sequences: list[Decoding]) -> None:
        """The draft starts only after a sequence's first token, so it does not add to the time to first token."""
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


def prefilled(decoder: Decoder, request: Request, tokens: Sequence[int], capacity: int) -> Cache:
    """A new cache that has read `tokens`."""
    cache = decoder.new_cache(request.prompt, request.audio, capacity)
    for start in range(0, len(tokens), PREFILL_TOKENS):
        decoder.read([list(tokens[start : start + PREFILL_TOKENS])], [cache], [1])
    return cache
