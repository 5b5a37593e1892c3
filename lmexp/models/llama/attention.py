"""Llama's grouped-query attention and its cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.kernels.matmul import Linear
from lmexp.models.attention import causal_attention
from lmexp.models.parts import Part, build_part, find_class
from lmexp.models.rotary import rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class KVCache:
    """Each layer's keys and values, (1, kv heads, capacity, head_dim), allocated once."""

    def __init__(self, layers: int, heads: int, capacity: int, head_dim: int, like: Tensor) -> None:
        self.stored = like.new_empty(layers, 2, 1, heads, capacity, head_dim)
        self.capacity, self.length = capacity, 0

    def reserve(self, count: int) -> int:
        """Make room for `count` more tokens. Returns the position of the first."""
        if self.length + count > self.capacity:
            raise ValueError(f"A cache for {self.capacity} tokens cannot take {self.length + count}.")
        self.length += count
        return self.length - count

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Store the reserved tokens' (tokens, heads, head_dim) keys and values, and attend over all so far."""
        keys, values = (self.stored[layer, half, :, :, : self.length] for half in (0, 1))
        keys[0, :, -len(key) :] = key.transpose(0, 1)
        values[0, :, -len(key) :] = value.transpose(0, 1)
        return causal_attention(query.transpose(0, 1)[None], keys, values, window)[0].transpose(0, 1)

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def fork(self, length: int, capacity: int) -> "KVCache":
        layers, _, _, heads, _, head_dim = self.stored.shape
        forked = KVCache(layers, heads, capacity, head_dim, self.stored)
        forked.stored[..., :length, :] = self.stored[..., :length, :]
        forked.length = length
        return forked


class Attention(nn.Module):
    """Grouped-query attention with rotary positions. `model.attention` takes a subclass.

    `project` and `output` treat each token alone. `attend` is given a function that mixes tokens, which keeps
    to documents and windows and fills the cache.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q_proj = Linear(dim, heads * head_dim, qkv_bias)
        self.k_proj = Linear(dim, kv_heads * head_dim, qkv_bias)
        self.v_proj = Linear(dim, kv_heads * head_dim, qkv_bias)
        self.o_proj = Linear(heads * head_dim, dim, output_bias)
        self.q_norm = qk_norm(head_dim) if qk_norm else None
        self.k_norm = qk_norm(head_dim) if qk_norm else None

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape = len(x), -1, self.head_dim
        query = self.q_proj(x).view(shape)
        key = self.k_proj(x).view(shape)
        value = self.v_proj(x).view(shape)
        if self.q_norm and self.k_norm:
            query = self.q_norm(query).to(value.dtype)
            key = self.k_norm(key).to(value.dtype)
        return rotate(query, rotation), rotate(key, rotation), value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> tuple[Tensor, None]:
        return attend(query, key, value).flatten(1).contiguous(), None

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended)


def build_attention(part: Part | None, *sizes: int, **options: Any) -> nn.Module:
    """Only the options that are switched on are passed, so a subclass need not take the others."""
    attention_class = find_class("attention", part or Attention)
    if not issubclass(attention_class, Attention):
        raise UserError(
            f"model.attention: {attention_class.__name__} should be a subclass of lmexp.Attention."
        )
    chosen = {name: value for name, value in options.items() if value}
    return build_part("attention", attention_class, *sizes, **chosen)


def attend_cached(
    caches: Sequence[KVCache], lengths: Sequence[int], *projected: Tensor, layer: int, window: int | None
) -> Tensor:
    if len(caches) == 1:
        query, key, value = projected
        return caches[0].attend(layer, query, key, value, window)
    documents = zip(caches, *(x.split(list(lengths)) for x in projected), strict=True)
    return torch.cat(
        [cache.attend(layer, query, key, value, window) for cache, query, key, value in documents]
    )
