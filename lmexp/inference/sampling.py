"""From logits to a token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lmexp.checks import UserError

NUCLEUS_GUESS = 256  # the top-p set nearly always lies within this many tokens, which spares a full sort


@dataclass(frozen=True)
class Sampling:
    """Temperature first, then top-k, then top-p. Temperature 0 is greedy; top_k 0 and top_p 1 are off."""

    temperature: float = 0.7
    top_p: float = 0.9
    top_k: int = 50

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and self.top_k >= 0):
            raise UserError(f"Sampling needs temperature ≥ 0, 0 < top_p ≤ 1 and top_k ≥ 0, not {vars(self)}.")

    def probabilities(self, logits: Tensor) -> Tensor:
        """The (vocabulary,) distribution that `choose` draws from."""
        if self.temperature == 0:
            return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
        chances = ((logits - logits.max()) / self.temperature).softmax(0)
        if not self.top_k and self.top_p == 1:
            return chances
        top, ids = chances.topk(min(self.top_k or NUCLEUS_GUESS, len(chances)))
        if self.top_k:
            top = top / top.sum()
        elif top.sum() < self.top_p:
            top, ids = chances.sort(descending=True)
        if self.top_p < 1:
            top = top * (top.cumsum(0) - top < self.top_p)
        return torch.zeros_like(chances).scatter_(0, ids, top / top.sum())

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        return draw(self.probabilities(logits), generator)


def draw(weights: Tensor, generator: torch.Generator) -> int:
    """An index with a chance in proportion to its weight, from one number of a CPU generator."""
    cumulative = weights.cpu().double().cumsum(0)
    point = torch.rand((), generator=generator, dtype=torch.float64) * cumulative[-1]
    return int(torch.searchsorted(cumulative, point, right=True))
