"""What XoneLM keeps of a sequence while it decodes."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmexp.runtime.hardware import upload


class LatentCache:
    """The latents of two chunks, the current chunk's final hidden states, and the memory."""

    def __init__(
        self, layers: int, capacity: int | None, latent_dim: int, chunk_size: int, like: Tensor
    ) -> None:
        """Without a `capacity`, it slides along with the window."""
        self.is_sliding = capacity is None
        slots = 2 * chunk_size if capacity is None else capacity
        self.latents = like.new_empty(slots, layers, latent_dim)
        self.hidden = like.new_empty(chunk_size, len(like))
        self.memory: Tensor | None = None
        self.hubs: Tensor | None = None  # (layers, 1, hub, latent), which change with the memory
        self.length = 0
        self.first = 0  # the position of latents[0]
        self.chunk_start = 0

    @property
    def room(self) -> int:
        """The tokens that are left in its chunk."""
        return self.chunk_start + len(self.hidden) - self.length

    def crop(self, length: int) -> None:
        if length < self.chunk_start:
            raise ValueError(
                f"XoneLM's memory has absorbed {self.chunk_start} tokens and cannot return to {length}."
            )
        self.length = min(self.length, length)

    def fork(self, length: int, capacity: int) -> "LatentCache | None":
        if length < self.chunk_start:
            return None
        forked = copy.copy(self)  # the memory and the hubs are replaced, never written to
        slots, layers, latent_dim = self.latents.shape
        used = length - self.first
        forked.latents = self.latents.new_empty(slots if self.is_sliding else capacity, layers, latent_dim)
        forked.latents[:used] = self.latents[:used]
        forked.hidden, forked.length = self.hidden.clone(), length
        return forked


def start_chunks(caches: Sequence[LatentCache]) -> None:
    """For caches whose chunk is full. One that slides drops the chunk before."""
    size = len(caches[0].hidden)
    sliding = [cache for cache in caches if cache.is_sliding and cache.chunk_start > cache.first]
    if sliding:
        torch._foreach_copy_([c.latents[:size] for c in sliding], [c.latents[size:] for c in sliding])
    for cache in sliding:
        cache.first = cache.chunk_start
    for cache in caches:
        cache.chunk_start = cache.length


def joined_past(caches: Sequence[LatentCache], reach: int | None) -> tuple[Tensor, list[int]]:
    """The latents within reach, (layers, sequences, keys, latent), and how many each sequence has.

    Padding goes on the left, which keeps every key's distance from the new tokens.
    """
    pasts = [cache.latents[: cache.length - cache.first][-(reach or 0) :] for cache in caches]
    counts = [len(past) for past in pasts]
    sizes = np.array(counts)[:, None]
    if (sizes == sizes[0]).all():
        return (torch.stack(pasts) if len(pasts) > 1 else pasts[0][None]).permute(2, 0, 1, 3), counts
    places = np.arange(sizes.max()) - (sizes.max() - sizes)
    rows = np.where(places < 0, sizes.sum(), sizes.cumsum(0) - sizes + places)
    end_to_end = torch.cat([*pasts, pasts[0].new_zeros(1, *pasts[0].shape[1:])])
    padded = end_to_end.index_select(0, upload(torch.from_numpy(rows.ravel()), end_to_end.device))
    return padded.unflatten(0, rows.shape).permute(2, 0, 1, 3), counts


def append(caches: Sequence[LatentCache], counts: list[int], hidden: Tensor, latents: Tensor) -> None:
    """Tokens of the current chunks: their (tokens, dim) final states, and (tokens, layers, latent)."""
    hidden_places, latent_places = [], []
    for cache, count in zip(caches, counts, strict=True):
        hidden_places.append(cache.hidden.narrow(0, cache.length - cache.chunk_start, count))
        latent_places.append(cache.latents.narrow(0, cache.length - cache.first, count))
        cache.length += count
    torch._foreach_copy_(hidden_places, hidden.detach().split(counts))
    torch._foreach_copy_(latent_places, latents.detach().split(counts))
