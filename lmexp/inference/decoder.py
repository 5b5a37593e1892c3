"""A model as the decoding loop sees it. Text and speech models differ only behind this."""

import itertools
import threading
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
from lmexp.inference.sampling import select_rows
from lmexp.models.base import LanguageModel
from lmexp.models.cache_pool import Cache, CachePool
from lmexp.runtime.hardware import free_memory_bytes

UNLIMITED = 2**62
UNLIKELY = -1e30  # a finite logit, in case a grammar allows nothing else
POOL_SHARE = 0.4  # of the free memory. A pool that grows needs its old memory beside the new for a moment.


class NotFinite(UserError):
    """`faulty` has the indices of the sequences whose rows of the `logits` are not finite."""

    def __init__(self, role: str, logits: Tensor, faulty: Sequence[int] = ()) -> None:
        super().__init__(f"The {role}'s logits are not finite. Use a higher precision, or an earlier model.")
        self.logits, self.faulty = logits, faulty

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # for a launcher, which pickles a job's error


class Decoder(ABC):
    role: str  # "model" or "draft", for messages
    context: int  # the most tokens in a sequence
    layers: int
    shares_prefixes = False  # as its pool does

    def __init__(self) -> None:
        self.lock = threading.RLock()  # for the threads that share its caches' memory

    def has_room(self, capacity: int, shared: int = 0) -> bool:
        return True

    def fork(self, cache: Cache, length: int, capacity: int) -> Cache | None:
        return None

    def free(self, cache: Cache) -> None:  # noqa: B027  (without a pool, there is nothing to do)
        """For a cache that is no longer used."""

    @abstractmethod
    def new_cache(self, prompt: Sequence[int], audio: np.ndarray | None, capacity: int) -> Cache:
        """For one sequence, of which it has read no token yet. A speech model hears its audio here."""

    @abstractmethod
    def _logits(self, tokens: Sequence[list[int]], caches: Sequence[Any], wanted: Sequence[int]) -> Tensor:
        """(Σ wanted, ids that the tokenizer has)"""

    def read(self, tokens: Sequence[list[int]], caches: Sequence[Cache], wanted: Sequence[int]) -> Tensor:
        """Feed each cache its tokens. Gives the fp32 logits that follow the last `wanted` ones of each."""
        logits = self._logits(tokens, caches, wanted).float()
        is_finite = logits.amax(1).isfinite().cpu()
        if not is_finite.all():
            faulty = [index for index, own in enumerate(is_finite.split(list(wanted))) if not own.all()]
            raise NotFinite(self.role, logits, faulty)
        return logits

    def lookahead(self, length: int) -> int:
        """How many tokens it can read after a sequence's first `length`, and forget again."""
        return self.context - length


class TextDecoder(Decoder):
    """A draft may lack a target's last, added tokens. It reads them as end-of-text and gives one only if it must."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, role: str = "model", pools: int = 1
    ) -> None:
        """`pools` is how many decoders divide the memory for caches among them."""
        super().__init__()
        self._pool_share = POOL_SHARE / pools
        self.model, self.tokenizer, self.role = model, tokenizer, role
        self.context, self.layers = model.max_positions or UNLIMITED, len(model.blocks)
        self._weights: object = None  # those that the fast step and the pool were made for
        self.pool = self._new_pool()
        self.shares_prefixes = self.pool.shares_prefixes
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
            self.pool = self._new_pool()
        return self.pool.allocate(capacity)

    def has_room(self, capacity: int, shared: int = 0) -> bool:
        return self.pool.has_room(capacity, shared)

    def fork(self, cache: Cache, length: int, capacity: int) -> Cache | None:
        return self.pool.fork(cache, length, capacity)

    def free(self, cache: Cache) -> None:
        self.pool.free(cache)

    def _new_pool(self) -> CachePool:
        return self.model.new_pool(int(self._pool_share * free_memory_bytes(self.model.device)))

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
        return F.pad(logits.float(), (0, self.missing), value=UNLIKELY) if self.missing else logits


def logits_at(
    rows: Sequence[int], model: LanguageModel, fast_step: FastStep | None, batch: Batch, caches: Sequence[Any]
) -> Tensor:
    """Feed the caches the batch. Returns the logits that follow these rows of it."""
    if fast_step and fast_step.takes(batch, caches):
        return fast_step(batch, caches, rows)
    hidden = model.hidden_states(batch.to(model.device), caches)
    return model.head_logits(select_rows(hidden, rows))
