"""XoneLM's attention: over the hub's latents and a decayed window of the document's."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.kernels.attention import latent_attention
from lmexp.kernels.matmul import Linear, batched_matmul
from lmexp.models.layers import RMSNorm
from lmexp.models.length_groups import LengthGroups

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


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # training may use a table that generation has cached
def _bias(window: Window, queries: int, earlier: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    heads, hub_size, reach = window
    keys = torch.arange(earlier + queries, device=device)
    distance = keys[earlier:, None] - keys
    if reach is None:
        bias = torch.where(distance >= 0, 0.0, -math.inf)[None]
    else:
        head = torch.arange(heads, device=device)[:, None]
        steps = torch.arange(reach, device=device)
        span, slope = reach ** (head / max(heads - 1, 1)), 2 ** (-2 - 8 * (head + 1) / heads)
        decay = F.pad(-(steps / span).square().log1p() - slope * steps, (0, 1), value=-math.inf)
        bias = decay[:, distance.where((distance >= 0) & (distance < reach), reach)]
    return F.pad(bias, (hub_size, 0), value=-math.log(hub_size or 1))[None].to(dtype)


class Context(NamedTuple):
    """What one layer's queries see besides their own chunk. Each tensor is (documents, keys, latent)."""

    groups: LengthGroups
    hub: Tensor
    past: Tensor
    window: Window
    is_padding: Tensor | None = None  # (documents, keys) of `past`, where their lengths differ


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

    def attend(self, query: Tensor, latents: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        groups, window = context.groups, context.window
        attended = []
        for documents, queries, own in zip(
            groups.documents, groups.split(query), groups.split(latents), strict=True
        ):
            hub = context.hub.expand(len(own), -1, -1) if len(context.hub) == 1 else context.hub[documents]
            before = context.past.shape[1]
            seen = torch.cat([context.past[documents], own], dim=1) if before else own
            blocks = []
            query_blocks = queries.split(QUERY_BLOCK, dim=1) if queries.shape[1] > QUERY_BLOCK else [queries]
            for block in query_blocks:
                earlier, count = window.earlier(before), block.shape[1]
                keys = torch.cat([hub, seen[:, before - earlier : before + count]], dim=1).to(query.dtype)
                bias = window.bias(count, earlier, query)
                if context.is_padding is not None:
                    is_padding = context.is_padding[documents, None, None, before - earlier :]
                    around = window.hub_size, earlier + count - is_padding.shape[-1]
                    bias = torch.where(F.pad(is_padding, around), -math.inf, bias)
                blocks.append(latent_attention(block, keys, bias, scale=self.head_dim**-0.5))
                before += count
            attended.append(torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0])
        return groups.join(attended).contiguous(), latents

    def output(self, attended: Tensor) -> Tensor:
        values = batched_matmul(attended.transpose(0, 1), self._up(1).mT)
        return self.o_proj(values.transpose(0, 1).flatten(1))

    def _up(self, half: int) -> Tensor:
        """(heads, head_dim, latent)"""
        return self.latent_up.weight.view(2, self.heads, self.head_dim, -1)[half]
