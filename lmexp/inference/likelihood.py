"""The log-probability of a continuation after a context, for many pairs at once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch, shared_length
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.decoder import NotFinite
from lmexp.kernels.softmax import cross_entropy_
from lmexp.models.base import LanguageModel
from lmexp.models.cache_pool import fork
from lmexp.models.loss import logit_slices
from lmexp.runtime.hardware import upload
from lmexp.tracking import console

PASS_TOKENS = {"cpu": 1024, "gpu": 8192}  # that one pass computes
MOST_REPEATS = 8  # a pass holds at most this many times as many, with the shared ones
# From this length on, a context is worth a cache of its own. A packed pass reads it again for each continuation:
# with all layers, or in a model that reads shared starts once, with attention alone.
SHORTEST_CACHED = 32
SHORTEST_CACHED_IF_SHARED = 128


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool  # whether each token is the likeliest at its place


class Pair(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.context + self.continuation[:-1]


def encode_pair(
    tokenizer: Tokenizer, context: str, continuation: str, encode: Callable[[str], list[int]] | None = None
) -> Pair:
    """As lm-eval does: white space moves to the continuation, and the joined text is split at the context's length."""
    encode = encode or tokenizer.encode
    stripped = context.rstrip()
    continuation = context[len(stripped) :] + continuation
    first = encode(stripped)
    second = encode(stripped + continuation)[len(first) :]
    # Nothing is left of a continuation that the context's last token has swallowed.
    second = second or tokenizer.encode(continuation, add_special_tokens=False)
    return Pair(tuple(first or [tokenizer.start_id]), tuple(second))


@torch.inference_mode()
def log_likelihoods(model: LanguageModel, pairs: Sequence[Pair]) -> list[Likelihood]:
    fitted = [_fitted(pair, model.max_positions) for pair in pairs]
    if cut := sum(new != old for new, old in zip(fitted, pairs, strict=True)):
        console.warn(
            f"{cut:,} of {len(pairs):,} texts are longer than the model's context of {model.max_positions} tokens. "
            "It reads only their ends."
        )
    found = {pair: Likelihood(0.0, True) for pair in fitted if not pair.continuation}
    wanted = list(dict.fromkeys(pair for pair in fitted if pair.continuation))
    with console.bar("Scoring", len(wanted)) as progress:
        for scored, hidden in _passes(model, _by_context(wanted)):
            found.update(zip(scored, _read_out(model, hidden, scored), strict=True))
            progress.update(len(found))
    return [found[pair] for pair in fitted]


def _fitted(pair: Pair, limit: int | None) -> Pair:
    if limit is None or len(pair.inputs) <= limit:
        return pair
    if len(pair.continuation) > limit:
        raise UserError(
            f"A continuation or choice has {len(pair.continuation)} tokens, "
            f"more than the model's context of {limit}. Shorten it."
        )
    return Pair(pair.context[len(pair.inputs) - limit :], pair.continuation)


def _by_context(pairs: list[Pair]) -> list[list[Pair]]:
    """The longest first, so that attention finds documents of like length side by side."""
    groups = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: -len(pair.inputs)):
        groups[pair.context].append(pair)
    return list(groups.values())


def _passes(model: LanguageModel, groups: list[list[Pair]]) -> Iterator[tuple[list[Pair], Tensor]]:
    """Some pairs, and the hidden states that predict their continuations."""
    packed: list[Pair] = []
    shortest = SHORTEST_CACHED_IF_SHARED if model.reads_shared_starts else SHORTEST_CACHED
    for group in groups:
        if len(group) > 1 and len(group[0].context) >= shortest and _can_fork(model):
            yield group, _after_cached_context(model, group)
        else:
            packed += group
    for pairs in _in_passes(model, packed):
        yield pairs, _packed(model, pairs)


def _can_fork(model: LanguageModel) -> bool:
    has_cache = type(model).new_cache is not LanguageModel.new_cache
    return has_cache and fork(model.new_cache(1), 0, 1) is not None


def _after_cached_context(model: LanguageModel, group: list[Pair]) -> Tensor:
    context = group[0].context[:-1]
    cache = model.new_cache(len(context))
    model.hidden_states(Batch.from_documents([context]).to(model.device), [cache])
    rests = [pair.inputs[len(context) :] for pair in group]
    caches = [fork(cache, len(context), len(pair.inputs)) for pair in group]
    return model.hidden_states(Batch.from_documents(rests).to(model.device), caches)


def _in_passes(model: LanguageModel, pairs: list[Pair]) -> Iterator[list[Pair]]:
    budget = PASS_TOKENS["cpu" if model.device.type == "cpu" else "gpu"]
    start = computed = held = 0
    for index, (pair, shared) in enumerate(zip(pairs, _shared_starts(model, pairs), strict=True)):
        is_new_context = shared < len(pair.context)
        if (computed >= budget and is_new_context) or held >= MOST_REPEATS * budget:
            yield pairs[start:index]
            start, computed, held = index, 0, 0
        computed += len(pair.inputs) - shared
        held += len(pair.inputs)
    if pairs:
        yield pairs[start:]


def _shared_starts(model: LanguageModel, pairs: list[Pair]) -> tuple[int, ...]:
    if not model.reads_shared_starts:
        return (0,) * len(pairs)
    documents = [(), *(pair.inputs for pair in pairs)]
    return tuple(itertools.starmap(shared_length, itertools.pairwise(documents)))


def _packed(model: LanguageModel, pairs: list[Pair]) -> Tensor:
    batch = Batch.from_documents([pair.inputs for pair in pairs])
    batch = replace(batch, shared=_shared_starts(model, pairs))
    ends = zip(itertools.accumulate(batch.lengths), pairs, strict=True)
    rows = torch.tensor([row for end, pair in ends for row in range(end - len(pair.continuation), end)])
    return model.hidden_states(batch.to(model.device)).index_select(0, upload(rows, model.device))


def _read_out(model: LanguageModel, hidden: Tensor, pairs: list[Pair]) -> list[Likelihood]:
    targets = upload(torch.tensor([token for pair in pairs for token in pair.continuation]), hidden.device)
    log_probs, misses = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
    for rows in logit_slices(hidden, model.vocab_size):
        logits = model.head_logits(hidden[rows]).float()
        misses[rows] = logits.gather(1, targets[rows, None])[:, 0] < logits.amax(1)
        losses, _ = cross_entropy_(logits, targets[rows])
        log_probs[rows] = -losses
    if log_probs.isnan().any():
        raise NotFinite("model", log_probs)
    sizes = [len(pair.continuation) for pair in pairs]
    parts = zip(log_probs.cpu().double().split(sizes), misses.cpu().split(sizes), strict=True)
    return [Likelihood(float(own.sum()), not missed.any()) for own, missed in parts]
