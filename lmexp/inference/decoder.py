"""A model as the decoding loop sees it. Text and speech models differ only behind this."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.fast_steps.choose import FastStep, choose_fast_step
from lmexp.models.base import Cache, LanguageModel

UNLIMITED = 2**62


class NotFinite(UserError):
    """`logits` has those of the sequences that are sound, and None for the others."""

    def __init__(self, role: str, logits: Sequence[Tensor | None]) -> None:
        super().__init__(f"The {role}'s logits are not finite. Use a higher precision, or an earlier model.")
        self.logits = logits

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # for a launcher, which pickles a job's error


class Decoder(ABC):
    role: str  # "model" or "draft", for messages
    context: int  # the most tokens in a sequence
    layers: int

    @abstractmethod
    def new_cache(self, prompt: Sequence[int], audio: np.ndarray | None, capacity: int) -> Cache:
        """For one sequence, of which it has read no token yet. A speech model hears its audio here."""

    @abstractmethod
    def _logits(self, tokens: Sequence[list[int]], caches: Sequence[Any], wanted: Sequence[int]) -> Tensor:
        """(Σ wanted, ids that the tokenizer has)"""

    def read(
        self, tokens: Sequence[list[int]], caches: Sequence[Cache], wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        """Feed each cache its tokens. Gives, for each, the fp32 logits that follow its last `wanted` ones."""
        logits = self._logits(tokens, caches, wanted).float()
        parts = logits.split(list(wanted)) if len(wanted) > 1 else [logits]
        if not logits.amax(1).isfinite().all():
            raise NotFinite(self.role, [part if part.amax(1).isfinite().all() else None for part in parts])
        return parts

    def lookahead(self, length: int) -> int:
        """How many tokens it can read after a sequence's first `length`, and forget again."""
        return self.context - length


class TextDecoder(Decoder):
    """A draft may lack a target's last, added tokens. It reads them as end-of-text and never gives one."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, role: str = "model") -> None:
        self.model, self.tokenizer, self.role = model, tokenizer, role
        self.context, self.layers = model.max_positions or UNLIMITED, len(model.blocks)
        self._weights: object = None  # those that the fast step was made for
        self.missing = max(len(tokenizer) - model.vocab_size, 0)
        lacked = range(model.vocab_size, len(tokenizer))
        if lacked and (role != "draft" or set(lacked) - set(tokenizer.backend.get_added_tokens_decoder())):
            fix = " Use a draft that was trained with the target's tokenizer." if role == "draft" else ""
            raise UserError(
                f"The tokenizer has {len(tokenizer):,} ids, but the {role} only {model.vocab_size:,}.{fix}"
            )

    def new_cache(self, prompt: Sequence[int], audio: np.ndarray | None, capacity: int) -> Cache:
        tensors = (*self.model.parameters(), *self.model.buffers())
        weights = [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
        if weights != self._weights:  # the model is new here, or has been moved or cast
            self.fast_step, self._weights = choose_fast_step(self.model), weights
        return self.model.new_cache(capacity)

    def lookahead(self, length: int) -> int:
        return min(super().lookahead(length), self.model.revocable_tokens(length) or UNLIMITED)

    def _logits(self, tokens: Sequence[list[int]], caches: Sequence[Any], wanted: Sequence[int]) -> Tensor:
        batch, known = Batch.from_documents(tokens), self.model.vocab_size
        if self.missing:
            batch.tokens[batch.tokens >= known] = min(self.tokenizer.end_id, known - 1)
        ends = zip(itertools.accumulate(batch.lengths), wanted, strict=True)
        rows = [row for end, count in ends for row in range(end - count, end)]
        logits = logits_at(rows, self.model, self.fast_step, batch, caches)
        logits = logits[:, : len(self.tokenizer)]
        return F.pad(logits, (0, self.missing), value=-math.inf) if self.missing else logits


def logits_at(
    rows: Sequence[int], model: LanguageModel, fast_step: FastStep | None, batch: Batch, caches: Sequence[Any]
) -> Tensor:
    """Feed the caches the batch. Returns the logits that follow these rows of it."""
    if fast_step and fast_step.takes(batch):
        return fast_step(batch, caches, rows)
    hidden = model.hidden_states(batch.to(model.device), caches)
    return model.head_logits(hidden[rows] if len(rows) < len(hidden) else hidden)
