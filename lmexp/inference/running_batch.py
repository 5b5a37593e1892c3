"""The one decoding loop. Requests join and leave it between any two rounds."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmexp.inference import admission, speculation
from lmexp.inference.admission import Admission, OnFailure
from lmexp.inference.decoder import Decoder, NotFinite
from lmexp.inference.decoding import Decoding
from lmexp.inference.penalties import adjusted
from lmexp.inference.requests import Request, TokenScore, token_scores
from lmexp.inference.sampling import indices, select_rows, tempered
from lmexp.inference.text_stream import Vocabulary
from lmexp.models.cache_pool import Cache

FEWEST_PREFILL_TOKENS = 64

Rows = dict[Decoding, range]  # of the round's logits
NewTokens = dict[Decoding, tuple[list[int], list[TokenScore]]]


def _raise(sequence: Decoding, error: Exception) -> None:
    raise error


class RunningBatch:
    """In a round the draft, if there is one, proposes tokens. The target reads them in one pass, and all
    sequences are sampled in one step.
    """

    def __init__(
        self,
        target: Decoder,
        vocabulary: Vocabulary,
        draft: Decoder | None = None,
        draft_length: int = 0,
        keeps_prefixes: bool = False,
    ) -> None:
        self.target, self.vocabulary, self.draft, self.draft_length = target, vocabulary, draft, draft_length
        self.queue = Admission(target, draft, keeps_prefixes)

    def __len__(self) -> int:
        return len(self.queue.waiting) + len(self.queue.running)

    def add(self, request: Request) -> Decoding:
        """It waits until the pool has room for it."""
        self.queue.waiting.append(Decoding(request, self.target.context, self.vocabulary))
        return self.queue.waiting[-1]

    @torch.inference_mode()
    def remove(self, sequence: Decoding) -> None:
        with self.target.lock:
            self.queue.remove(sequence)

    def clear(self) -> None:
        """Removes every sequence, and keeps nothing of them."""
        with self.target.lock:
            self.queue.clear()

    def step(self, on_failure: OnFailure = _raise) -> Iterator[tuple[Decoding, str]]:
        """One round: for each new token, its sequence and the text that it adds. A finished sequence leaves."""
        with self.target.lock, torch.inference_mode():
            self.queue.admit(on_failure)
            new_tokens = self._round(on_failure) if self.queue.running else {}
        for sequence, (tokens, scores) in new_tokens.items():
            for piece in sequence.append(tokens, scores):
                yield sequence, piece
            if sequence.generation.finish_reason:
                self.remove(sequence)

    def _round(self, on_failure: OnFailure) -> NewTokens:
        if self.draft:
            self._propose(self.draft)
        logits, rows = self._read(on_failure)
        ready: Rows = {}
        for sequence, own in rows.items():
            if sequence.is_scoring_prompt:
                _score_prompt(sequence, logits[own.start : own.stop])
            if not sequence.is_reading_prompt:
                ready[sequence] = own
            elif sequence.cache.length == len(sequence.tokens):
                ready |= dict.fromkeys([sequence, *self.queue.fork_twins(sequence)], own[-1:])
        if not ready:
            return {}
        new_tokens = _sample(list(ready), select_rows(logits, [row for own in ready.values() for row in own]))
        for sequence in ready:
            if sequence.constraint and (error := sequence.constraint.error()):
                del new_tokens[sequence]
                self.queue.remove(sequence, is_sound=False)
                on_failure(sequence, error)
            else:
                sequence.commit(new_tokens[sequence][0])
        return new_tokens

    def _read(self, on_failure: OnFailure) -> tuple[Tensor, Rows]:
        """The target's pass over what each sequence has not read, or over the next part of its prompt."""
        sequences = list(self.queue.running)
        unread = [each.tokens[each.cache.length :] for each in sequences]
        long_prompts = sum(len(tokens) > FEWEST_PREFILL_TOKENS for tokens in unread)
        share = max(admission.ROUND_TOKENS // max(long_prompts, 1), FEWEST_PREFILL_TOKENS)
        inputs, rows, end = [], {}, 0
        for sequence, tokens in zip(sequences, unread, strict=True):
            most = (
                admission.SCORED_TOKENS
                if sequence.is_scoring_prompt
                else min(share, admission.PREFILL_TOKENS)
            )
            inputs.append(tokens[:most] + sequence.proposal.tokens)
            wanted = len(inputs[-1]) if sequence.is_scoring_prompt else 1 + len(sequence.proposal.tokens)
            rows[sequence] = range(end, end + wanted)
            end += wanted
        try:
            caches = [each.cache for each in sequences]
            return self.target.read(inputs, caches, [len(own) for own in rows.values()]), rows
        except NotFinite as error:
            for index in error.faulty:
                del rows[sequences[index]]
                self.queue.remove(sequences[index], is_sound=False)
                on_failure(sequences[index], error)
            return error.logits, rows

    def _propose(self, draft: Decoder) -> None:
        """The draft starts only after a sequence's first token, so it does not add to the time to first token."""
        limits = {
            each: min(
                self.draft_length,
                each.capacity - len(each.tokens) - 1,  # the target adds a token of its own
                self.target.lookahead(len(each.tokens)),
                draft.lookahead(len(each.tokens)),
            )
            for each in self.queue.running
            if not each.is_reading_prompt
        }
        proposing = [each for each, limit in limits.items() if limit > 0]
        _give_draft_caches(draft, [each for each in proposing if each.draft_cache is None])
        while proposing:
            unread = [
                each.proposal.tokens[-1:] or each.tokens[each.draft_cache.length :] for each in proposing
            ]
            logits = draft.read(unread, [each.draft_cache for each in proposing], [1] * len(proposing))
            places = [each.place_after(len(each.proposal.tokens)) for each in proposing]
            speculation.extend([each.proposal for each in proposing], adjusted(logits, places))
            proposing = [
                each
                for each in proposing
                if len(each.proposal.tokens) < limits[each] and each.proposal.tokens[-1] not in each.stop_ids
            ]


def _sample(sequences: list[Decoding], logits: Tensor) -> NewTokens:
    """Each sequence has a row of logits for each proposed token, and one more."""
    counts = [len(each.proposal.tokens) + 1 for each in sequences]
    firsts = [0, *itertools.accumulate(counts)]
    if any(each.constraint and each.constraint.may_reason for each in sequences):
        likeliest = logits.argmax(1).tolist()
        for sequence, first in zip(sequences, firsts, strict=False):
            if sequence.constraint:
                sequence.constraint.begin(likeliest[first])
    places = [
        each.place_after(n) for each, count in zip(sequences, counts, strict=True) for n in range(count)
    ]
    allowed = adjusted(logits, places)
    verified = speculation.verify([each.proposal for each in sequences], allowed)

    rows: list[int] = []
    tokens: list[int] = []
    requests: list[Request] = []
    for sequence, first, own in zip(sequences, firsts, verified, strict=False):
        if sequence.request.top_log_probs is not None:
            rows += range(first, first + len(own))
            tokens += own
            requests += [sequence.request] * len(own)
    scores = iter(
        _scores(select_rows(logits, rows), select_rows(allowed, rows), tokens, requests) if rows else ()
    )
    new_tokens = {}
    for sequence, own in zip(sequences, verified, strict=True):
        count = 0 if sequence.request.top_log_probs is None else len(own)
        new_tokens[sequence] = own, list(itertools.islice(scores, count))
    return new_tokens


def _scores(logits: Tensor, allowed: Tensor, tokens: list[int], requests: list[Request]) -> list[TokenScore]:
    """`allowed` are the logits after the penalties and the grammar."""
    if rows := [row for row, request in enumerate(requests) if request.scores_as_sampled]:
        sampled = tempered(select_rows(allowed, rows), [requests[row].sampling for row in rows])
        logits = sampled if len(rows) == len(logits) else logits.index_copy(0, indices(rows, logits), sampled)
    return token_scores(logits, tokens, [request.top_log_probs or 0 for request in requests])


def _score_prompt(sequence: Decoding, logits: Tensor) -> None:
    read, top = sequence.cache.length, sequence.request.top_log_probs or 0
    if following := sequence.tokens[read - len(logits) + 1 : read + 1]:
        sequence.generation.prompt_scores += token_scores(logits, following, [top] * len(following))


def _give_draft_caches(draft: Decoder, sequences: list[Decoding]) -> None:
    """The draft, too, reads a prompt once for all of its samples."""
    readers: dict[object, Decoding] = {}
    for sequence in sequences:
        prompt, capacity = sequence.request.prompt, sequence.capacity
        if reader := readers.get(sequence.prompt_key):
            sequence.draft_cache = draft.fork(reader.draft_cache, len(prompt), capacity)
        if sequence.draft_cache is None:
            sequence.draft_cache = prefilled(draft, sequence.request, prompt, capacity)
            readers[sequence.prompt_key] = sequence


def prefilled(decoder: Decoder, request: Request, tokens: Sequence[int], capacity: int) -> Cache:
    """A new cache that has read `tokens`. The caller frees it."""
    cache = decoder.new_cache(request.prompt, request.audio, capacity)
    for start in range(0, len(tokens), admission.PREFILL_TOKENS):
        decoder.read([list(tokens[start : start + admission.PREFILL_TOKENS])], [cache], [1])
    return cache
