"""One pass's attention for sequences that continue their caches. Its calls do not grow with their number."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lmexp.kernels.attention import attention
from lmexp.kernels.paged_attention import CPU_PAGED_ATTENTION, paged_attention
from lmexp.models.attention import DocumentAttention, causal_attention
from lmexp.models.llama.cache import BLOCK_TOKENS, KVCache
from lmexp.runtime.hardware import upload

FEW_QUERIES = 8  # as in decoding, or in checking a draft's tokens
FEW_KEYS = 512  # up to here, padding a sequence's keys costs less than another call
MAX_GATHERED = 1 << 18  # keys that one call copies out of the pool


class CachedAttention:
    """Reserves the tokens in their caches. It is then called for each layer."""

    def __init__(self, caches: Sequence[KVCache], counts: Sequence[int]) -> None:
        for cache, count in zip(caches, counts, strict=True):
            cache.reserve(count)
        members = list(_grouped(caches, counts))
        self.groups = [_Group([caches[i] for i in own], [counts[i] for i in own]) for own in members]
        if len(members) > 1:
            firsts = np.cumsum(counts) - counts
            rows = np.concatenate([firsts[i] + np.arange(counts[i]) for own in members for i in own])
            self._order, self._back = map(self.groups[0].upload, (rows, np.argsort(rows)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None) -> Tensor:
        """All are (tokens, heads, head_dim)."""
        if len(self.groups) == 1:
            return self.groups[0].attend(query, key, value, layer, window)
        sizes = [sum(group.counts) for group in self.groups]
        queries, keys, values = (x.index_select(0, self._order).split(sizes) for x in (query, key, value))
        parts = zip(self.groups, queries, keys, values, strict=True)
        attended = [group.attend(q, k, v, layer, window) for group, q, k, v in parts]
        return torch.cat(attended).index_select(0, self._back)


def _grouped(caches: Sequence[KVCache], counts: Sequence[int]) -> Iterator[list[int]]:
    """The indices of sequences that are alike enough to be padded to one shape."""
    groups = defaultdict(list)
    for index, (cache, count) in enumerate(zip(caches, counts, strict=True)):
        sizes = _size_class(count, FEW_QUERIES), _size_class(cache.length, FEW_KEYS)
        is_new = count == cache.length
        groups[cache.pool, None if is_new else sizes].append(index)
    for members in groups.values():
        most = max(MAX_GATHERED // max(caches[index].length for index in members), 1)
        for start in range(0, len(members), most):
            yield members[start : start + most]


def _size_class(size: int, smallest: int) -> int:
    return ((size - 1) // smallest).bit_length()


class _Group:
    def __init__(self, caches: list[KVCache], counts: list[int]) -> None:
        self.caches, self.counts, self.pool = caches, counts, caches[0].pool
        self.lengths = np.array([cache.length for cache in caches])
        self.positions = [np.arange(c.length - n, c.length) for c, n in zip(caches, counts, strict=True)]
        slots = [cache.slots(own) for cache, own in zip(caches, self.positions, strict=True)]
        self.new_slots = self.upload(np.concatenate(slots))
        self.is_new = sum(counts) == self.lengths.sum()
        self._masks: dict[int | None, Tensor] = {}

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.pool.stored.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None) -> Tensor:
        stored = self.pool.stored[layer]
        store(stored, self.new_slots, key, value)
        if self.is_new:
            return self._documents(query, key, value, window)
        query = query.to(stored.dtype)
        if len(self.caches) == 1:
            return self._attend_alone(query, stored, window)
        if max(self.counts) <= FEW_QUERIES and CPU_PAGED_ATTENTION.works(query.device, query.dtype):
            return paged_attention(query, stored, *self._tables, BLOCK_TOKENS, window)
        return self._attend_padded(query, stored, window)

    def _attend_alone(self, query: Tensor, stored: Tensor, window: int | None) -> Tensor:
        if self._side_by_side:
            keys, values = stored[:, None, :, self._side_by_side]
        else:
            keys, values = stored.index_select(2, self._key_slots[0])[:, None]
        return causal_attention(query.transpose(0, 1)[None], keys, values, window)[0].transpose(0, 1)

    def _attend_padded(self, query: Tensor, stored: Tensor, window: int | None) -> Tensor:
        rows, positions, real = self._padded_queries
        if window not in self._masks:
            self._masks[window] = visible_keys(positions, self._key_slots.shape[1], window)
        queries = query.index_select(0, rows).unflatten(0, positions.shape)
        attended = gathered_attention(queries, stored, self._key_slots, self._masks[window])
        return attended.flatten(0, 1).index_select(0, real)

    @cached_property
    def _documents(self) -> DocumentAttention:
        return DocumentAttention(self.counts, self.pool.stored.device)

    @cached_property
    def _side_by_side(self) -> slice | None:
        """A lone sequence's slots, if they need no gathering."""
        [cache] = self.caches
        blocks = cache.blocks[: (cache.length - 1) // BLOCK_TOKENS + 1]
        first = int(blocks[0]) * BLOCK_TOKENS
        return slice(first, first + cache.length) if (np.diff(blocks) == 1).all() else None

    @cached_property
    def _key_slots(self) -> Tensor:
        """(sequences, keys). Padding repeats a sequence's last key: a mask would not hide a NaN in unused memory."""
        places = np.arange(self.lengths.max())
        slots = [cache.slots(np.minimum(places, cache.length - 1)) for cache in self.caches]
        return self.upload(np.stack(slots))

    @cached_property
    def _padded_queries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The token at each place of (sequences, queries), its position, and the places that are no padding."""
        counts, places = np.array(self.counts)[:, None], np.arange(max(self.counts))
        rows = counts.cumsum(0) - counts + np.minimum(places, counts - 1)
        positions = np.concatenate(self.positions)[rows]
        return self.upload(rows.ravel()), self.upload(positions), self.upload(np.flatnonzero(places < counts))

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's table of blocks, and its position."""
        tables = block_tables(self.caches, int(self.lengths.max()))
        return tables.repeat(self.counts, axis=0), np.concatenate(self.positions)


def block_tables(caches: Sequence[KVCache], keys: int) -> np.ndarray:
    """(sequences, blocks), for the first `keys` tokens of each."""
    tables = np.zeros((len(caches), (keys - 1) // BLOCK_TOKENS + 1), np.int64)
    for table, cache in zip(tables, caches, strict=True):
        table[: len(cache.blocks)] = cache.blocks[: len(table)]
    return tables


def store(stored: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Writes (tokens, heads, head_dim) keys and values into one layer of a pool."""
    stored.index_copy_(2, slots, torch.stack([key, value]).transpose(1, 2).to(stored.dtype))


def visible_keys(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """(sequences, 1, queries, keys), for queries at these (sequences, queries) positions."""
    distance = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def gathered_attention(query: Tensor, stored: Tensor, slots: Tensor, visible: Tensor) -> Tensor:
    """`query` and the result are (sequences, queries, heads, head_dim), and `slots` is (sequences, keys)."""
    keys, values = stored.index_select(2, slots.flatten()).unflatten(2, slots.shape).transpose(1, 2)
    if query.shape[1] > 1:
        return attention(query.transpose(1, 2), keys, values, visible).transpose(1, 2)
    # Heads that share their keys become rows of one matmul, which reads the keys once.
    rows = query.reshape(*keys.shape[:2], -1, query.shape[-1])
    return attention(rows, keys, values, visible).reshape(query.shape)
