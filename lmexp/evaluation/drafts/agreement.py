"""What a target and its draft each say, and how often the draft predicts the target's next token."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.evaluation.intervals import wilson_interval
from lmexp.inference.decoder import Decoder
from lmexp.inference.engine import DecodingLoop
from lmexp.inference.requests import Generation, Request
from lmexp.inference.running_batch import prefilled
from lmexp.inference.sampling import Sampling, probabilities
from lmexp.inference.text_stream import Vocabulary

FORCED_TOKENS = 128  # read at a time, which bounds the logits


@dataclass(frozen=True)
class Pair:
    target: Decoder
    draft: Decoder
    vocabulary: Vocabulary

    def alone(self, decoder: Decoder) -> DecodingLoop:
        return DecodingLoop(decoder, self.vocabulary)

    def speculating(self, draft_length: int) -> DecodingLoop:
        return DecodingLoop(self.target, self.vocabulary, self.draft, draft_length)

    def fitted(self, request: Request) -> Request:
        """With no more new tokens than both contexts have room for."""
        for decoder in (self.target, self.draft):
            self.alone(decoder).check(request)
        room = min(self.target.context, self.draft.context) - len(request.prompt)
        return replace(request, max_new_tokens=min(request.max_new_tokens, room))


@dataclass(frozen=True)
class Timed:
    generation: Generation
    seconds: float
    first_token_seconds: float  # hearing the audio and reading the prompt


@dataclass(frozen=True)
class Comparison:
    """Of one request. The lists have an entry for each token of the target's greedy output."""

    target: Timed
    draft: Timed
    target_choices: list[int]  # each model's argmax, given the target's tokens before it
    draft_choices: list[int]
    overlaps: list[float]  # Σ min(p, q): the chance that speculation accepts the draft's token
    target_loss: float  # the target's summed cross-entropy on its own output…
    draft_loss: float  # …and on the draft's
    guessing_loss: float  # for one token, of a uniform guess

    @property
    def matches(self) -> list[bool]:
        return [ours == theirs for ours, theirs in zip(self.target_choices, self.draft_choices, strict=True)]

    @property
    def identical(self) -> bool:
        return self.target.generation.token_ids == self.draft.generation.token_ids


def timed(loop: DecodingLoop, request: Request) -> Timed:
    started = time.perf_counter()
    steps = [(generation, time.perf_counter() - started) for _, _, generation in loop.decode([request])]
    return Timed(steps[-1][0], steps[-1][1], steps[0][1])


@torch.inference_mode()
def compare(pair: Pair, request: Request) -> Comparison:
    """Both decode greedily. The request's sampling matters only to `overlaps`."""
    greedy = replace(request, sampling=Sampling(temperature=0))
    target, draft = timed(pair.alone(pair.target), greedy), timed(pair.alone(pair.draft), greedy)
    tokens, drafted = target.generation.token_ids, draft.generation.token_ids
    target_choices, draft_choices, overlaps, target_loss = [], [], [], 0.0
    for (ours, following), (theirs, _) in zip(
        forced(pair.target, request, tokens), forced(pair.draft, request, tokens), strict=True
    ):
        target_choices += ours.argmax(1).tolist()
        draft_choices += theirs.argmax(1).tolist()
        p, q = (probabilities(logits, [request.sampling] * len(logits)) for logits in (ours, theirs))
        overlaps += p.minimum(q).sum(1).tolist()
        target_loss += _loss(ours, following)
    draft_loss = target_loss
    if drafted != tokens:
        draft_loss = sum(itertools.starmap(_loss, forced(pair.target, request, drafted)))
    guessing_loss = math.log(ours.shape[1])
    return Comparison(
        target, draft, target_choices, draft_choices, overlaps, target_loss, draft_loss, guessing_loss
    )


def forced(decoder: Decoder, request: Request, tokens: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Teacher forcing after the prompt: slices of (count, vocabulary) logits, with the tokens they predict."""
    cache = prefilled(decoder, request, request.prompt[:-1], len(request.prompt) + len(tokens))
    fed = [request.prompt[-1], *tokens[:-1]]
    for start in range(0, len(tokens), FORCED_TOKENS):
        part = slice(start, start + FORCED_TOKENS)
        logits = decoder.read([fed[part]], [cache], [len(fed[part])])
        yield logits, torch.tensor(tokens[part], device=logits.device)
    decoder.free(cache)


def _loss(logits: Tensor, following: Tensor) -> float:
    return float(F.cross_entropy(logits, following, reduction="sum"))


def agreement_interval(groups: Sequence[Sequence[bool]]) -> tuple[float, float]:
    """Wilson's 95% interval for the share of matches.

    Positions of one prompt are not independent. Where prompts differ more than chance explains, the sample
    counts as that much smaller.
    """
    count: float = sum(map(len, groups))
    share = sum(map(sum, groups)) / count
    if len(groups) > 1:
        squares = sum((sum(group) - share * len(group)) ** 2 for group in groups)
        if variance := squares / count**2 * len(groups) / (len(groups) - 1):
            count = min(count, share * (1 - share) / variance)
    return wilson_interval(share, count)
