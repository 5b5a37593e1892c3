"""Whether speculation pays on this machine: predicted from the cost of steps, then timed."""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lmexp.checks import UserError
from lmexp.evaluation.drafts.agreement import Comparison, Pair, Timed, timed
from lmexp.inference.decoder import Decoder
from lmexp.inference.requests import Request, acceptance_rate
from lmexp.inference.running_batch import prefilled
from lmexp.inference.speculation import Proposal, extend
from lmexp.models.cache_pool import Cache
from lmexp.tracking import console

LONGEST_DRAFT = 8
FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Prediction:
    draft_length: int  # k
    acceptance_rate: float  # a
    draft_step: float  # c, in the target's one-token steps
    verify_step: float  # v, the target's step on k + 1 tokens
    decoding_speedup: float  # once both have read the prompt
    speedup: float  # of whole answers


@dataclass(frozen=True)
class Measurement:
    speedup: float
    acceptance_rate: float | None
    tokens_per_second: float
    speculative_tokens_per_second: float
    same_tokens: bool


def decoding_speedup(acceptance: float, length: int, draft_step: float, verify_step: float) -> float:
    """(1 + a + … + a^k) / (k·c + v): the tokens that a round yields, over its cost."""
    return sum(acceptance**power for power in range(length + 1)) / (length * draft_step + verify_step)


def expected_acceptance(requests: Sequence[Request], comparisons: Sequence[Comparison], length: int) -> float:
    """From replaying the rounds along the target's outputs.

    The mean overlap would be too high: easy tokens come in runs, and it is within those that the target
    adds a token of its own, unproposed.
    """
    accepted = judged = 0.0
    for request, comparison in zip(requests, comparisons, strict=True):
        overlaps = comparison.overlaps
        starts = [0.0, 1.0] + [0.0] * len(overlaps)  # the chance that a round begins at each position
        for first in range(1, len(overlaps)):
            chance, end = starts[first], min(first + length, len(overlaps), request.max_new_tokens - 1)
            for place in range(first, end):
                judged, accepted = judged + chance, accepted + chance * overlaps[place]
                starts[place + 1] += chance * (1 - overlaps[place])
                chance *= overlaps[place]
            starts[end + 1] += chance
    return accepted / judged if judged else 0.0


def predict(
    pair: Pair, requests: Sequence[Request], comparisons: Sequence[Comparison], longest: int, seconds: float
) -> list[Prediction]:
    """For each draft length up to `longest` that the models allow. Steps are timed for about `seconds`."""
    by_length = sorted(zip(requests, comparisons, strict=True), key=lambda case: len(case[0].prompt))
    request, typical = by_length[(len(requests) - 1) // 2]
    costs = _step_costs(pair, request, typical.target.generation.token_ids, longest, seconds)

    # Only what follows the first token gets faster, and the draft has the prompt to read as well.
    whole = sum(each.target.seconds for each in comparisons)
    start = sum(each.target.first_token_seconds for each in comparisons)
    draft_start = sum(each.draft.first_token_seconds for each in comparisons)
    predictions = []
    for length, cost in costs.items():
        acceptance = expected_acceptance(requests, comparisons, length)
        gain = decoding_speedup(acceptance, length, *cost)
        overall = whole / (start + draft_start + (whole - start) / gain)
        predictions.append(Prediction(length, acceptance, *cost, gain, overall))
    return predictions


def measure(pair: Pair, requests: Sequence[Request], draft_length: int, seconds: float) -> Measurement:
    """Each request with and without the draft in turn, which spreads a busy machine's load over both."""
    plain: list[Timed] = []
    speculative: list[Timed] = []
    started = time.perf_counter()
    while not plain or time.perf_counter() - started < seconds:
        for request in console.track(requests, "Timing", len(requests)):
            plain.append(timed(pair.alone(pair.target), request))
            speculative.append(timed(pair.speculating(draft_length), request))
    before, after = (
        sum(len(run.generation.token_ids) for run in runs) / sum(run.seconds for run in runs)
        for runs in (plain, speculative)
    )
    generations = [run.generation for run in speculative]
    same = generations == [run.generation for run in plain]
    return Measurement(after / before, acceptance_rate(generations), before, after, same)


@torch.inference_mode()
def _step_costs(
    pair: Pair, request: Request, answer: list[int], longest: int, seconds: float
) -> dict[int, tuple[float, float]]:
    """c and v of each length. They are timed in whole rounds, since a model slows the one that follows it."""

    def longest_at(place: int) -> int:
        return min(longest, pair.target.lookahead(place) - 1, pair.draft.lookahead(place))

    # As near the answer's middle as the contexts and chunk edges allow.
    first = len(request.prompt)
    middle = first + len(answer) // 2
    place = max(range(first, middle + longest + 2), key=lambda at: (longest_at(at), -abs(at - middle)))
    lengths = range(1, longest_at(place) + 1)
    if not lengths:
        raise UserError("The prompts leave no room in the context for a draft's tokens. Shorten them.")
    tokens = [*request.prompt, *itertools.islice(itertools.cycle(answer), place - first)]
    target, draft = (
        prefilled(each, request, tokens, place + longest + 1) for each in (pair.target, pair.draft)
    )
    generator = torch.Generator().manual_seed(0)

    def steps(decoder: Decoder, cache: Cache, count: int, width: int) -> float:
        """The mean seconds of `count` steps on `width` tokens, with the choice of a token after each."""
        started = time.perf_counter()
        proposal = Proposal(request.sampling, generator)
        for _ in range(count):
            logits = decoder.read([tokens[-1:] * width], [cache], [width])
            extend([proposal], logits[-1:])
        cache.crop(place)
        return (time.perf_counter() - started) / count

    samples: dict[int, list[tuple[float, float]]] = {length: [] for length in lengths}
    started = time.perf_counter()
    while len(samples[1]) < FEWEST_ROUNDS or time.perf_counter() - started < seconds:
        for length in lengths:
            unit = steps(pair.target, target, 1, 1)  # it follows a step of the target, as in plain decoding
            drafting = steps(pair.draft, draft, length, 1)
            verifying = steps(pair.target, target, 1, length + 1)
            samples[length].append((drafting / unit, verifying / unit))
    pair.target.free(target)
    pair.draft.free(draft)
    return {
        length: (statistics.median(c for c, _ in rounds), statistics.median(v for _, v in rounds))
        for length, rounds in samples.items()
    }
