"""What the decoding loop is asked for, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmexp.inference.sampling import Sampling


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


class TokenScore(NamedTuple):
    """By the model's own distribution, before any sampling setting."""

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


def token_scores(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    """Row i of the logits predicts tokens[i]."""
    log_probs = logits[: len(tokens)].log_softmax(1)
    ids = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    picked = log_probs.gather(1, ids[:, None])[:, 0].tolist()
    values, indices = log_probs.topk(min(top, logits.shape[1]))
    likeliest = [dict(zip(*row, strict=True)) for row in zip(indices.tolist(), values.tolist(), strict=True)]
    return [TokenScore(*row) for row in zip(tokens, picked, likeliest, strict=True)]
