"""What XoneLM keeps of a sequence while it decodes."""

import copy

from torch import Tensor


class LatentCache:
    """The latents of two chunks, the current chunk's final hidden states, and the memory."""

    def __init__(
        self, layers: int, capacity: int | None, latent_dim: int, chunk_size: int, like: Tensor
    ) -> None:
        """Without a `capacity`, it slides along with the window."""
        self.is_sliding = capacity is None
        slots = 2 * chunk_size if capacity is None else capacity
        self.latents = like.new_empty(layers, 1, slots, latent_dim)
        self.hidden = like.new_empty(1, chunk_size, len(like))
        self.memory: Tensor | None = None
        self.hubs: list[Tensor] = []  # each layer's latents of the hub, which change with the memory
        self.length = 0
        self.first = 0  # the position of latents[:, :, 0]
        self.chunk_start = 0

    def past(self) -> list[Tensor]:
        """Each layer's (1, tokens, latent)."""
        return list(self.latents[:, :, : self.length - self.first])

    def append(self, hidden: Tensor, latents: Tensor) -> None:
        """Tokens of the current chunk: their (tokens, dim) final states, and (layers, tokens, latent)."""
        place, slot = self.length - self.chunk_start, self.length - self.first
        self.hidden[0, place : place + len(hidden)] = hidden
        self.latents[:, 0, slot : slot + len(hidden)] = latents
        self.length += len(hidden)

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
        layers, _, slots, latent_dim = self.latents.shape
        used = length - self.first
        forked.latents = self.latents.new_empty(layers, 1, slots if self.is_sliding else capacity, latent_dim)
        forked.latents[:, :, :used] = self.latents[:, :, :used]
        forked.hidden, forked.length = self.hidden.clone(), length
        return forked
