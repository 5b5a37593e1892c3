"""From logits to a token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lmexp.checks import UserError

NUCLEUS_GUESS = 256  # the top-p set nearly always lies within this many tokens, which spares a full sort


@dataclass(frozen=True)
class Sampling:
    """In transformers' order: the penalty, temperature, top-k, top-p, min-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_p: float = 0.9  # 1 is off
    top_k: int = 50  # 0 is off
    repetition_penalty: float = 1.0  # 1 is off
    min_p: float = 0.0  # as a share of the likeliest token's chance; 0 is off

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
            raise UserError(f"Sampling needs temperature ≥ 0, 0 < top_p ≤ 1 and top_k ≥ 0, not {vars(self)}.")
        if not (0 < self.repetition_penalty < math.inf and 0 <= self.min_p <= 1):
            raise UserError(f"Sampling needs repetition_penalty > 0 and 0 ≤ min_p ≤ 1, not {vars(self)}.")

    def penalized(self, logits: Tensor, *seen: Sequence[int]) -> Tensor:
        """With the tokens that were seen made less likely (Keskar et al., 2019)."""
        if self.repetition_penalty == 1:
            return logits
        ids = torch.tensor(list(set().union(*seen)), device=logits.device)
        picked = logits[ids]
        lowered = torch.where(picked < 0, picked * self.repetition_penalty, picked / self.repetition_penalty)
        return logits.index_put((ids,), lowered)

    def probabilities(self, logits: Tensor) -> Tensor:
        """The (vocabulary,) distribution that `choose` draws from."""
        if self.temperature == 0:
            return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
        probs = ((logits - logits.max()) / self.temperature).softmax(0)
        if not self.top_k and self.top_p == 1:
            return self._above_min_p(probs)
        top, ids = probs.topk(min(self.top_k or NUCLEUS_GUESS, len(probs)))
        if self.top_k:
            top = top / top.sum()
        elif top.sum() < self.top_p:
            top, ids = probs.sort(descending=True)
        if self.top_p < 1:
            top = top * (top.cumsum(0) - top < self.top_p)
        return torch.zeros_like(probs).scatter_(0, ids, self._above_min_p(top / top.sum()))

    def _above_min_p(self, probs: Tensor) -> Tensor:
        if not self.min_p:
            return probs
        kept = probs * (probs >= self.min_p * probs.max())
        return kept / kept.sum()

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            row = logits.detach().numpy() if logits.is_cpu else logits  # numpy's argmax is vectorized
            return int(row.argmax())
        return draw(self.probabilities(logits), generator)


def draw(weights: Tensor, generator: torch.Generator) -> int:
    """An index with a chance in proportion to its weight, from one number of a CPU generator."""
    cumulative = weights.cpu().double().cumsum(0)
    point = torch.rand((), generator=generator, dtype=torch.float64) * cumulative[-1]
    return int(torch.searchsorted(cumulative, point, right=True))
