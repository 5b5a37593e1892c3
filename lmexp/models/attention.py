"""Causal grouped-query attention within each document of a batch."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.models.length_groups import LengthGroups


def causal_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """All are (documents, heads, length, head_dim). The queries are those of the last keys."""
    queries, keys = query.shape[2], key.shape[2]
    if queries == 1:
        if window is not None:
            key, value = key[:, :, -window:], value[:, :, -window:]
        # Heads that share their keys become rows of one product, which reads the cache once.
        rows = query.reshape(*key.shape[:2], -1, query.shape[-1])
        return F.scaled_dot_product_attention(rows, key, value).reshape(query.shape)
    if not query.is_cpu:  # of the GPU kernels only flash takes grouped heads, and it takes no mask
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    grouped = key.shape[1] != query.shape[1]
    if queries == keys and (window is None or keys <= window):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=grouped)


class DocumentAttention:
    """One call of flash attention over all documents where the GPU has it; else a call for each group."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """All are (tokens, heads, head_dim)."""
        if _has_flash(query):
            from torch.nn.attention.varlen import varlen_attn

            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
            longest, reach = max(self.lengths), (-1 if window is None else window - 1, 0)
            return varlen_attn(
                query, key, value, self._edges, self._edges, longest, longest, window_size=reach
            )  # type: ignore[return-value]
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
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=self.device)


def _has_flash(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )
