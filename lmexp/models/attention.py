"""Causal grouped-query attention within each document of a batch."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lmexp.kernels.attention import PACKED_ATTENTION, attention, document_edges, packed_attention
from lmexp.models.length_groups import LengthGroups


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
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return attention(query, key, value, visible)


class DocumentAttention:
    """Uses one flash attention call for all documents if it can, or else one call for each `LengthGroups` group."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """All are (tokens, heads, head_dim)."""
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
    def _edges(self) -> Tensor:
        return document_edges(self.lengths, self.device)
