"""From logits to tokens, for all sequences at once. Each has its own settings and its own random numbers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.runtime.hardware import upload

NUCLEUS_GUESS = 256  # the top-p set nearly always lies within this many tokens, which spares a full sort


@dataclass(frozen=True)
class Sampling:
    """In transformers' order: the penalties, temperature, top-k, top-p, min-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_p: float = 0.9  # 1 is off
    top_k: int = 50  # 0 is off
    repetition_penalty: float = 1.0  # 1 is off
    min_p: float = 0.0  # as a share of the likeliest token's chance; 0 is off
    frequency_penalty: float = 0.0  # taken from a logit for each time that the answer has its token
    presence_penalty: float = 0.0  # taken from it once
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits

    @classmethod
    def of(
        cls,
        temperature: float,
        top_p: float | None,
        top_k: int | None,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
    ) -> "Sampling":
        """From a user's settings, in which None is off."""
        penalty = 1.0 if repetition_penalty is None else repetition_penalty
        return cls(temperature, 1.0 if top_p is None else top_p, top_k or 0, penalty, min_p or 0.0)

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and self.top_k >= 0):
            given = f"{self.temperature}, {self.top_p} and {self.top_k}"
            raise UserError(f"Sampling needs temperature ≥ 0, 0 < top_p ≤ 1 and top_k ≥ 0, not {given}.")
        if not (0 < self.repetition_penalty < math.inf and 0 <= self.min_p <= 1):
            given = f"{self.repetition_penalty} and {self.min_p}"
            raise UserError(f"Sampling needs repetition_penalty > 0 and 0 ≤ min_p ≤ 1, not {given}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0


class Candidates(NamedTuple):
    """The tokens that some rows may become, in the order of the vocabulary, and their chances."""

    probs: Tensor
    ids: Tensor | None = None  # None is the whole vocabulary


def choose(logits: Tensor, samplings: Sequence[Sampling], generators: Sequence[torch.Generator]) -> list[int]:
    """A token for each row. A row that is not greedy takes one number from its generator."""
    order: list[int] = []
    chosen = []
    for rows, (probs, ids) in _candidates(logits, samplings):
        order += rows
        if ids is not None and samplings[rows[0]].is_greedy:
            chosen.append(ids)
            continue
        places = draw(probs, [generators[row] for row in rows])[:, None]
        chosen.append(places if ids is None else ids.gather(1, places))
    tokens = dict(zip(order, torch.cat(chosen)[:, 0].tolist(), strict=True))
    return [tokens[row] for row in range(len(samplings))]


def probabilities(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The (rows, vocabulary) distributions that `choose` draws from."""
    whole = torch.empty_like(logits)
    for rows, (probs, ids) in _candidates(logits, samplings):
        if ids is not None:
            probs = logits.new_zeros(len(rows), logits.shape[1]).scatter_(1, ids, probs)
        whole.index_copy_(0, indices(rows, logits), probs)
    return whole


def draw(weights: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """For each row, an index with a chance in proportion to its weight, from one number of a CPU generator."""
    uniform = torch.stack([torch.rand(1, generator=each, dtype=torch.float64) for each in generators])
    if weights.is_cpu:
        cumulative = weights.cumsum(1, dtype=torch.float64)
        return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
    # An accelerator adds in fp32 and in parallel, so its sums can rise where a weight is 0.
    cumulative = weights.cumsum(1).masked_fill_(weights == 0, -1)
    points = upload(uniform.float(), weights.device) * cumulative.amax(1, keepdim=True)
    return (cumulative >= points).float().argmax(1)


def indices(rows: Sequence[int], like: Tensor) -> Tensor:
    return upload(torch.tensor(rows, dtype=torch.long), like.device)


def select_rows(x: Tensor, rows: Sequence[int]) -> Tensor:
    return x if list(rows) == list(range(len(x))) else x.index_select(0, indices(rows, x))


def _candidates(logits: Tensor, samplings: Sequence[Sampling]) -> Iterator[tuple[list[int], Candidates]]:
    """The rows fall into a few kinds, and each kind is filtered at once."""
    kinds = defaultdict(list)
    for row, sampling in enumerate(samplings):
        if sampling.is_greedy:
            kinds[_greedy].append(row)
        elif sampling.top_k:
            kinds[_top_k].append(row)
        else:
            kinds[_nucleus if sampling.top_p < 1 else _unlimited].append(row)
    for kind, rows in kinds.items():
        yield rows, kind(select_rows(logits, rows), [samplings[row] for row in rows])


def _greedy(logits: Tensor, samplings: list[Sampling]) -> Candidates:
    # On a CPU, numpy's argmax is vectorized and torch's is not.
    ids = torch.from_numpy(logits.detach().numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    return Candidates(logits.new_ones(len(logits), 1), ids[:, None])


def _top_k(logits: Tensor, samplings: list[Sampling]) -> Candidates:
    top, ids = logits.topk(min(max(each.top_k for each in samplings), logits.shape[1]))
    is_beyond = torch.arange(top.shape[1], device=top.device) >= _column(samplings, "top_k", top)
    return _truncated(_softmax(top.masked_fill(is_beyond, -math.inf), samplings), ids, samplings)


def _nucleus(logits: Tensor, samplings: list[Sampling]) -> Candidates:
    probs = _softmax(logits, samplings)
    top, ids = probs.topk(min(NUCLEUS_GUESS, probs.shape[1]))
    if (top.sum(1, keepdim=True) < _column(samplings, "top_p", top)).any():
        top, ids = probs.sort(descending=True)
    return _truncated(top, ids, samplings)


def _unlimited(logits: Tensor, samplings: list[Sampling]) -> Candidates:
    return Candidates(_above_min_p(_softmax(logits, samplings), samplings))


def tempered(logits: Tensor, samplings: list[Sampling]) -> Tensor:
    """Logits whose softmax is that at each row's temperature, which must be above 0."""
    if all(each.temperature == 1 for each in samplings):
        return logits
    shifted = logits - logits.amax(1, keepdim=True)  # so that a tiny temperature does not overflow
    return shifted.div_(_column(samplings, "temperature", logits))


def _softmax(logits: Tensor, samplings: list[Sampling]) -> Tensor:
    return tempered(logits, samplings).softmax(1)


def _truncated(descending: Tensor, ids: Tensor, samplings: list[Sampling]) -> Candidates:
    top_p = _column(samplings, "top_p", descending)
    kept = descending * ((descending.cumsum(1) - descending < top_p) | (top_p == 1))
    probs = _above_min_p(kept / kept.sum(1, keepdim=True), samplings)
    # In this order, a random number gives the same token however many candidates the other rows have.
    ids, order = ids.sort()
    return Candidates(probs.gather(1, order), ids)


def _above_min_p(probs: Tensor, samplings: list[Sampling]) -> Tensor:
    if not any(each.min_p for each in samplings):
        return probs
    kept = probs * (probs >= _column(samplings, "min_p", probs) * probs.amax(1, keepdim=True))
    return kept / kept.sum(1, keepdim=True)


def _column(samplings: list[Sampling], name: str, like: Tensor) -> Tensor:
    values = torch.tensor([[getattr(each, name)] for each in samplings], dtype=torch.float32)
    return upload(values, like.device)
