"""Causal grouped-query attention within each document of a batch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lmexp.kernels.attention import PACKED_ATTENTION, attention, document_edges, packed_attention
from lmexp.kernels.tiled_attention import edges_of, suits_tiles, tiled_attention, unbiased, whole_reach
from lmexp.models.length_groups import LengthGroups

QUERY_BLOCK = 512


def causal_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """All are (documents, heads, length, head_dim). With fewer queries than keys, they are the last tokens'."""
    queries, keys = query.shape[2], key.shape[2]
    if queries == 1:
        if window is not None:
            key, value = key[:, :, -window:], value[:, :, -window:]
        # Heads that share their keys become rows of one matmul, which reads the cache once.
        rows = query.reshape(*key.shape[:2], -1, query.shape[-1])
        return attention(rows, key, value).reshape(query.shape)
    if queries == keys and (window is None or keys <= window):
        return attention(query, key, value, causal=True)
    if window is not None and queries > QUERY_BLOCK:
        return _in_blocks(query, key, value, window)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return attention(query, key, value, visible)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """Each block of queries gets only the keys in its reach, so time and memory grow linearly with the length."""
    end = key.shape[2] - query.shape[2]
    attended = []
    for block in query.split(QUERY_BLOCK, dim=2):
        start = max(end - window + 1, 0)
        end += block.shape[2]
        attended.append(causal_attention(block, key[:, :, start:end], value[:, :, start:end], window))
    return torch.cat(attended, dim=2)


class DocumentAttention:
    """Uses one kernel call for all documents if it can, or else one call for each `LengthGroups` group."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """All are (tokens, heads, head_dim)."""
        if suits_tiles(query) and value.shape == key.shape:
            reach = whole_reach(max(self.lengths))
            pattern = unbiased(query.shape[1], key.shape[1], min(window or reach, reach))
            return tiled_attention(query, key, value, self._tile_edges, pattern, query.shape[-1] ** -0.5)
        if PACKED_ATTENTION.works(query.device, query.dtype, query.shape[-1], window is not None):
            return packed_attention(query, key, value, self._edges, max(self.lengths), window)
        attended = [
            causal_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), window).transpose(1, 2)
            for q, k, v in zip(*map(self._groups.split, (query, key, value)), strict=True)
        ]
        return self._groups.join(attended)

    @cached_property
    def _groups(self) -> LengthGroups:
        return LengthGroups(self.lengths, self.device)

    @cached_property
    def _tile_edges(self) -> np.ndarray:
        return edges_of(self.lengths, self.lengths)

    @cached_property
    def _edges(self) -> Tensor:
        return document_edges(self.lengths, self.device)
