"""What the decoding loop is asked for, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lmexp.inference.grammars import Grammar
from lmexp.inference.sampling import Sampling, indices
from lmexp.runtime.seeds import derive_seed


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None  # None draws one from torch's global generator
    stop: Sequence[str] = ()
    audio: np.ndarray | None = field(default=None, compare=False)  # what a speech model hears
    top_log_probs: int | None = None  # score each new token, beside this many of the likeliest
    scores_prompt: bool = False  # and each of the prompt's but the first
    grammar: Grammar | None = None  # that the answer has to follow
    scores_as_sampled: bool = False  # new tokens are scored after the penalties, grammar and temperature


def samples_of(request: Request, count: int) -> list[Request]:
    """The first is the request itself, and the others have seeds that follow from its own."""
    if request.seed is None:
        return [request] * count
    seeds = [derive_seed(request.seed, "choice", index) for index in range(1, count)]
    return [request, *(replace(request, seed=seed) for seed in seeds)]


class TokenScore(NamedTuple):
    """By the model's own distribution, before any sampling setting, unless the request says otherwise."""

    token: int
    log_prob: float
    likeliest: dict[int, float]  # log-probabilities by token, the highest first


@dataclass
class Generation:
    """`finish_reason` is "stop" (an end token or a stop string), "length" or "context"."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # new ones only, an end token included
    finish_reason: str | None = None
    # Of a draft's tokens. Those that follow a rejected one count as neither.
    accepted: int = field(default=0, compare=False)
    rejected: int = field(default=0, compare=False)
    reused: int = field(default=0, compare=False)  # tokens of the prompt that a kept cache had read
    scores: list[TokenScore] = field(default_factory=list, compare=False)
    prompt_scores: list[TokenScore] = field(default_factory=list, compare=False)

    def as_result(self) -> dict[str, Any]:
        """What result.json keeps of it."""
        return {"text": self.text, "token_ids": self.token_ids, "finish_reason": self.finish_reason}


def acceptance_rate(generations: Sequence[Generation]) -> float | None:
    """None if no token was proposed."""
    accepted = sum(generation.accepted for generation in generations)
    judged = accepted + sum(generation.rejected for generation in generations)
    return accepted / judged if judged else None


def token_scores(logits: Tensor, tokens: Sequence[int], tops: Sequence[int]) -> list[TokenScore]:
    """Row i of the logits predicts tokens[i], which is scored beside the tops[i] likeliest."""
    log_probs = logits[: len(tokens)].log_softmax(1)
    picked = log_probs.gather(1, indices(tokens, logits)[:, None])[:, 0].tolist()
    values, ids = log_probs.topk(min(max(tops), logits.shape[1]))
    rows = zip(ids.tolist(), values.tolist(), tops, strict=True)
    likeliest = [dict(zip(own_ids[:top], own[:top], strict=True)) for own_ids, own, top in rows]
    return [TokenScore(*row) for row in zip(tokens, picked, likeliest, strict=True)]
