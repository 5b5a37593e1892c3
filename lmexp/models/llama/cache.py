"""Llama's keys and values, in blocks that sequences with the same start share (Kwon et al., 2023)."""

import math

import numpy as np
from torch import Tensor

from lmexp.models.cache_pool import CachePool

BLOCK_TOKENS = 16


class KVCache:
    """One sequence's table of blocks. It has all that it will need from the start, so it never has to wait."""

    def __init__(self, pool: "BlockPool", blocks: np.ndarray, capacity: int, length: int = 0) -> None:
        self.pool, self.blocks, self.capacity, self.length = pool, blocks, capacity, length

    def reserve(self, count: int) -> int:
        """Make room for `count` more tokens. Returns the position of the first."""
        if self.length + count > self.capacity:
            raise ValueError(f"A cache for {self.capacity} tokens cannot take {self.length + count}.")
        self.length += count
        return self.length - count

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Where the pool keeps these tokens."""
        return self.blocks[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS

    def crop(self, length: int) -> None:
        if length < self.length:
            self.pool.unshare(self, range(length // BLOCK_TOKENS, self.length // BLOCK_TOKENS))
            self.length = length

    def fork(self, length: int, capacity: int) -> "KVCache":
        return self.pool.fork(self, length, capacity)


class BlockPool(CachePool):
    """`stored` is (layers, keys or values, kv heads, slots, head_dim). It grows as blocks are needed."""

    shares_prefixes = True

    def __init__(self, layers: int, heads: int, head_dim: int, like: Tensor, memory_bytes: int) -> None:
        self.stored = like.new_empty(layers, 2, heads, 0, head_dim)
        self.max_tokens = memory_bytes // (layers * 2 * heads * head_dim * like.element_size())
        self.references = np.zeros(0, np.int64)  # for each block, the sequences that have it

    @property
    def used_tokens(self) -> int:
        return int(np.count_nonzero(self.references)) * BLOCK_TOKENS

    def has_room(self, capacity: int, shared: int = 0) -> bool:
        own_blocks = _blocks_for(capacity) - shared // BLOCK_TOKENS
        return self.used_tokens + own_blocks * BLOCK_TOKENS <= self.max_tokens

    def allocate(self, capacity: int) -> KVCache:
        return KVCache(self, self._take(_blocks_for(capacity)), capacity)

    def fork(self, cache: KVCache, length: int, capacity: int) -> KVCache:
        """Full blocks are shared. The last one is copied, since both sequences will write to it."""
        pool = cache.pool  # an earlier one, if the model has been moved since
        full, rest = divmod(length, BLOCK_TOKENS)
        own = pool._take(_blocks_for(capacity) - full)
        if rest:
            pool._copy(cache.blocks[full], own[0])
        pool.references[cache.blocks[:full]] += 1
        return KVCache(pool, np.concatenate([cache.blocks[:full], own]), capacity, length)

    def free(self, cache: KVCache) -> None:
        cache.pool.references[cache.blocks] -= 1
        cache.blocks, cache.capacity, cache.length = cache.blocks[:0], 0, 0

    def unshare(self, cache: KVCache, places: range) -> None:
        """Gives the cache its own copy of any shared block at these places of its table."""
        for place in places:
            block = cache.blocks[place]
            if self.references[block] > 1:
                [cache.blocks[place]] = self._take(1)
                self._copy(block, cache.blocks[place])
                self.references[block] -= 1

    def _take(self, count: int) -> np.ndarray:
        """The lowest free blocks, so that a lone sequence's lie side by side."""
        missing = count - np.count_nonzero(self.references == 0)
        if missing > 0:
            self._grow(len(self.references) + int(missing))
        blocks = np.flatnonzero(self.references == 0)[:count]
        self.references[blocks] = 1
        return blocks

    def _grow(self, least: int) -> None:
        old, before = self.stored, len(self.references)
        blocks = max(least, min(2 * before, self.max_tokens // BLOCK_TOKENS))
        grown = old.new_empty(*old.shape[:3], blocks * BLOCK_TOKENS, old.shape[4])
        grown[:, :, :, : before * BLOCK_TOKENS] = old
        self.stored, self.references = grown, np.pad(self.references, (0, blocks - before))

    def _copy(self, source: int, target: int) -> None:
        blocks = self.stored.unflatten(3, (-1, BLOCK_TOKENS))
        blocks[:, :, :, int(target)] = blocks[:, :, :, int(source)]


def _blocks_for(tokens: int) -> int:
    return math.ceil(tokens / BLOCK_TOKENS)
