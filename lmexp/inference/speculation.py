"""Which of a draft's tokens the target keeps (Leviathan, Kalman and Matias, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmexp.inference.sampling import Sampling, draw


@dataclass
class Proposal:
    """One round's draft tokens. Without any, verifying it is an ordinary decoding step."""

    sampling: Sampling
    generator: torch.Generator
    before: Sequence[int] = ()  # the sequence so far, for the repetition penalty
    tokens: list[int] = field(default_factory=list)
    probs: list[Tensor] = field(default_factory=list)  # what each was drawn from, unless greedily

    def extend(self, draft_logits: Tensor) -> None:
        draft_logits = self.sampling.penalized(draft_logits, self.before, self.tokens)
        if self.sampling.temperature == 0:
            self.tokens.append(int(draft_logits.argmax()))
        else:
            self.probs.append(self.sampling.probabilities(draft_logits))
            self.tokens.append(draw(self.probs[-1], self.generator))

    def verify(self, logits: Tensor) -> list[int]:
        """The accepted tokens, then one of the target's own, from its (tokens + 1, vocabulary) logits."""
        for index, token in enumerate(self.tokens):
            row = self.sampling.penalized(logits[index], self.before, self.tokens[:index])
            if self.sampling.temperature == 0:
                kept = int(row.argmax())
            else:
                p = self.sampling.probabilities(row)
                kept = keep_or_replace(token, p, self.probs[index], self.generator)
            if kept != token:
                return [*self.tokens[:index], kept]
        row = self.sampling.penalized(logits[-1], self.before, self.tokens)
        return [*self.tokens, self.sampling.choose(row, self.generator)]


def keep_or_replace(token: int, p: Tensor, q: Tensor, generator: torch.Generator) -> int:
    """Turns a draw from q into one from p: keep it with chance min(1, p/q), else draw from max(p − q, 0)."""
    if float(torch.rand((), generator=generator)) * float(q[token]) < float(p[token]):
        return token
    residual = (p - q).clamp_(min=0)
    return draw(residual, generator) if residual.any() else token  # else they differ by rounding alone
