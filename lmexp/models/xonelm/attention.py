"""XoneLM's attention: over the hub's latents and a decayed window of the document's."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.kernels.attention import attention
from lmexp.kernels.matmul import Linear, batched_matmul
from lmexp.kernels.tiled_attention import Pattern, edges_of, suits_tiles, tiled_attention, whole_reach
from lmexp.models.layers import RMSNorm
from lmexp.models.length_groups import LengthGroups
from lmexp.runtime.hardware import upload

QUERY_BLOCK = 256  # queries per call, so that most keys outside their window are never multiplied
DECODE_QUERIES = 8


class Window(NamedTuple):
    """Which keys a query sees, and the bias on each."""

    heads: int
    hub_size: int
    reach: int | None  # None sees the whole document, without decay

    def earlier(self, available: int) -> int:
        """How many of the `available` keys before a query it can see."""
        return available if self.reach is None else min(available, self.reach - 1)

    def bias(self, queries: int, earlier: int, like: Tensor) -> Tensor:
        """(1, heads, queries, hub + earlier + queries), for queries that follow `earlier` keys."""
        # A short block is a corner of the full one's table, so ragged batches share a few tables.
        rows = queries if queries <= DECODE_QUERIES else min(QUERY_BLOCK, self.reach or QUERY_BLOCK)
        table = _bias(self, rows, earlier, like.device, like.dtype)
        return table[:, :, :queries, : self.hub_size + earlier + queries]

    @property
    def hub_bias(self) -> float:
        return -math.log(self.hub_size or 1)


def _decay(heads: int, reach: int, device: torch.device) -> Tensor:
    """(heads, reach): the bias at each distance."""
    head = torch.arange(heads, device=device)[:, None]
    steps = torch.arange(reach, device=device)
    span = reach ** (head / max(heads - 1, 1))
    slope = 2 ** (-2 - 8 * (head + 1) / heads)
    return -(steps / span).square().log1p() - slope * steps


@lru_cache(maxsize=64)
def _pattern(window: Window, reach: int) -> Pattern:
    """The same bias as `Window.bias`, for tiled attention."""
    cpu = torch.device("cpu")
    bias = _decay(window.heads, reach, cpu) if window.reach else torch.zeros(window.heads, reach, device=cpu)
    return Pattern.of(bias, kv_heads=1, hub_size=window.hub_size, hub_bias=window.hub_bias)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # training may use a table that generation has cached
def _bias(window: Window, queries: int, earlier: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    heads, hub_size, reach = window
    keys = torch.arange(earlier + queries, device=device)
    distance = keys[earlier:, None] - keys
    if reach is None:
        bias = torch.where(distance >= 0, 0.0, -math.inf)[None]
    else:
        decay = F.pad(_decay(heads, reach, device), (0, 1), value=-math.inf)
        bias = decay[:, distance.where((distance >= 0) & (distance < reach), reach)]
    return F.pad(bias, (hub_size, 0), value=window.hub_bias)[None].to(dtype)


class ChunkAttention:
    """Attention for one chunk of each document. Every layer calls it, so what they share is worked out once.

    A query sees its document's hub, the latents of its past, and those of its own chunk.
    """

    def __init__(self, lengths: Sequence[int], window: Window, past_sizes: Sequence[int]) -> None:
        self.lengths, self.window, self.past_sizes = lengths, window, past_sizes
        self._rows: Tensor | None = None
        self._groups: LengthGroups | None = None
        self._is_padding: Tensor | None = None

    def __call__(self, hub: Tensor, past: Tensor, query: Tensor, latents: Tensor, scale: float) -> Tensor:
        """`hub` is (documents or 1, keys, latent). `past` is (documents, keys, latent), padded on the left."""
        if suits_tiles(query):
            return self._in_tiles(hub, past, query, latents, scale)
        return self._in_blocks(hub, past, query, latents, scale)

    def _in_tiles(self, hub: Tensor, past: Tensor, query: Tensor, latents: Tensor, scale: float) -> Tensor:
        if self._rows is None:
            self._rows = self._key_rows(len(hub), past.shape[1])
        keys = torch.cat([hub.flatten(0, 1), past.flatten(0, 1), latents]).index_select(0, self._rows)[
            :, None
        ]
        reach = self.window.reach or whole_reach(past.shape[1] + max(self.lengths))
        return tiled_attention(query, keys, keys, self._edges, _pattern(self.window, reach), scale)

    def _key_rows(self, hubs: int, past_width: int) -> Tensor:
        """Each document's keys, as rows of all hubs, all pasts and all chunks laid end to end."""
        hub_size = self.window.hub_size
        own_start = hubs * hub_size + len(self.lengths) * past_width
        rows = []
        for document, (length, past_size) in enumerate(zip(self.lengths, self.past_sizes, strict=True)):
            hub_start = document * hub_size if hubs > 1 else 0
            past_end = hubs * hub_size + (document + 1) * past_width
            rows.append(np.arange(hub_start, hub_start + hub_size))
            rows.append(np.arange(past_end - past_size, past_end))
            rows.append(np.arange(own_start, own_start + length))
            own_start += length
        return torch.from_numpy(np.concatenate(rows))

    @cached_property
    def _edges(self) -> np.ndarray:
        sizes = zip(self.past_sizes, self.lengths, strict=True)
        return edges_of(self.lengths, [self.window.hub_size + past + own for past, own in sizes])

    def _in_blocks(self, hubs: Tensor, past: Tensor, query: Tensor, latents: Tensor, scale: float) -> Tensor:
        """Through torch's kernels, for a block of queries at a time."""
        if self._groups is None:
            self._groups = LengthGroups(self.lengths, query.device)
            is_padding = np.arange(past.shape[1], 0, -1) > np.array(self.past_sizes)[:, None]
            self._is_padding = (
                upload(torch.from_numpy(is_padding), query.device) if is_padding.any() else None
            )
        groups, window = self._groups, self.window
        attended = []
        for documents, queries, own in zip(
            groups.documents, groups.split(query), groups.split(latents), strict=True
        ):
            hub = hubs.expand(len(own), -1, -1) if len(hubs) == 1 else hubs[documents]
            before = past.shape[1]
            seen = torch.cat([past[documents], own], dim=1) if before else own
            blocks = []
            query_blocks = queries.split(QUERY_BLOCK, dim=1) if queries.shape[1] > QUERY_BLOCK else [queries]
            for block in query_blocks:
                earlier, count = window.earlier(before), block.shape[1]
                keys = torch.cat([hub, seen[:, before - earlier : before + count]], dim=1).to(query.dtype)
                bias = window.bias(count, earlier, query)
                if self._is_padding is not None:
                    is_hidden = self._is_padding[documents, None, None, before - earlier :]
                    around = window.hub_size, earlier + count - is_hidden.shape[-1]
                    bias = torch.where(F.pad(is_hidden, around), -math.inf, bias)
                keys = keys[:, None].expand(-1, window.heads, -1, -1)
                blocks.append(attention(block.transpose(1, 2), keys, keys, bias, scale=scale).transpose(1, 2))
                before += count
            attended.append(torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0])
        return groups.join(attended)


# One layer's `ChunkAttention`, with its hub and its past given. It takes queries, latents and the scale.
Attend = Callable[[Tensor, Tensor, float], Tensor]


class LatentAttention(nn.Module):
    """Keys and values are `up(latent)`. Here `up` is folded into the query and the output instead.

    The result is the same, and all heads then read one small latent for each token.
    """

    def __init__(self, dim: int, heads: int, latent_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, dim // heads
        self.q_proj = Linear(dim, dim)
        self.latent_down = Linear(dim, latent_dim)
        self.latent_norm = RMSNorm(latent_dim)
        self.latent_up = Linear(latent_dim, 2 * dim)  # keys, then values
        self.o_proj = Linear(dim, dim)

    def latents(self, x: Tensor) -> Tensor:
        down = self.latent_down(x)
        return self.latent_norm(down).to(down.dtype)

    def project(self, x: Tensor, rotation: None) -> tuple[Tensor, Tensor]:
        """Queries (tokens, heads, latent) and latents (tokens, latent)."""
        query = self.q_proj(x).view(len(x), self.heads, -1)
        return batched_matmul(query.transpose(0, 1), self._up(0)).transpose(0, 1), self.latents(x)

    def attend(self, query: Tensor, latents: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        return attend(query, latents, self.head_dim**-0.5).contiguous(), latents

    def output(self, attended: Tensor) -> Tensor:
        values = batched_matmul(attended.transpose(0, 1), self._up(1).mT)
        return self.o_proj(values.transpose(0, 1).flatten(1))

    def _up(self, half: int) -> Tensor:
        """(heads, head_dim, latent)"""
        return self.latent_up.weight.view(2, self.heads, self.head_dim, -1)[half]
