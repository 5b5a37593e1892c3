"""Llama, with the variations that Mistral, Qwen2 and Qwen3 add to it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import Count, Positive, Rate, UserError
from lmexp.data.batch import Batch
from lmexp.models.attention import DocumentAttention, causal_attention
from lmexp.models.base import LanguageModel, check_sizes
from lmexp.models.layers import Block, RMSNorm, SwiGLU, initialize
from lmexp.models.matmul import Linear
from lmexp.models.rotary import rotary_frequencies, rotate, rotation_at

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class KVCache:
    """Each layer's keys and values, (1, kv heads, capacity, head_dim), allocated once."""

    def __init__(self, layers: int, heads: int, capacity: int, head_dim: int, like: Tensor) -> None:
        self.stored = like.new_empty(layers, 2, 1, heads, capacity, head_dim)
        self.capacity, self.length = capacity, 0

    def reserve(self, count: int) -> int:
        """Make room for `count` more tokens. Gives the place of the first."""
        if self.length + count > self.capacity:
            raise ValueError(f"A cache for {self.capacity} tokens cannot take {self.length + count}.")
        self.length += count
        return self.length - count

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Store the reserved tokens' (tokens, heads, head_dim) keys and values, and attend over all so far."""
        keys, values = (self.stored[layer, half, :, :, : self.length] for half in (0, 1))
        keys[0, :, -len(key) :], values[0, :, -len(key) :] = key.transpose(0, 1), value.transpose(0, 1)
        return causal_attention(query.transpose(0, 1)[None], keys, values, window)[0].transpose(0, 1)

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)


class Attention(nn.Module):
    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm_eps: float | None,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q_proj = Linear(dim, heads * head_dim, qkv_bias)
        self.k_proj = Linear(dim, kv_heads * head_dim, qkv_bias)
        self.v_proj = Linear(dim, kv_heads * head_dim, qkv_bias)
        self.o_proj = Linear(heads * head_dim, dim, output_bias)
        self.q_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else None
        self.k_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else None

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape = len(x), -1, self.head_dim
        query, key, value = self.q_proj(x).view(shape), self.k_proj(x).view(shape), self.v_proj(x).view(shape)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query).to(value.dtype), self.k_norm(key).to(value.dtype)
        return rotate(query, rotation), rotate(key, rotation), value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> tuple[Tensor, None]:
        return attend(query, key, value).flatten(1).contiguous(), None

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended)


class Llama(LanguageModel):
    """`windows` has each layer's sliding window or None. `family` is the model_type that it is saved as."""

    model_type = "llama"

    def __init__(
        self,
        vocab_size: Count = 32000,
        dim: Count = 512,
        num_layers: Count = 12,
        num_heads: Count = 8,
        num_kv_heads: Count | None = None,
        mlp_dim: Count | None = None,
        max_positions: Count = 2048,
        dropout: Rate = 0.0,
        tie_embeddings: bool = True,
        rope_theta: Positive = 10000.0,
        norm_eps: Positive = 1e-6,
        *,
        head_dim: Count | None = None,
        rope_scaling: dict[str, Any] | None = None,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        windows: list[int | None] | None = None,
        family: str = "llama",
    ) -> None:
        super().__init__()
        kv_heads, mlp_dim = num_kv_heads or num_heads, mlp_dim or 3 * dim
        check_sizes(
            head_dim * num_heads if head_dim else dim, num_heads, vocab_size=vocab_size, num_layers=num_layers
        )
        head_dim = head_dim or dim // num_heads
        if num_heads % kv_heads:
            raise UserError(
                f"model.num_heads ({num_heads}) must be a multiple of model.num_kv_heads ({kv_heads})."
            )
        if head_dim % 2:
            raise UserError(f"Rotary positions need an even model.dim / model.num_heads, not {head_dim}.")
        self.config.update(num_kv_heads=kv_heads, mlp_dim=mlp_dim, head_dim=head_dim)
        self.max_positions = max_positions
        self.windows = windows or [None] * num_layers
        # Not a buffer: it must stay fp32 when the model is cast.
        self.rotary = rotary_frequencies(head_dim, rope_theta, rope_scaling)

        qkv_bias, qk_norm_eps = attention_bias or family == "qwen2", norm_eps if family == "qwen3" else None
        self.embedding = nn.Embedding(vocab_size, dim)
        self.blocks = nn.ModuleList()
        for _ in range(num_layers):
            attention = Attention(dim, num_heads, kv_heads, head_dim, qkv_bias, attention_bias, qk_norm_eps)
            self.blocks.append(Block(attention, SwiGLU(dim, mlp_dim, mlp_bias), dim, norm_eps, dropout))
        self.norm = RMSNorm(dim, norm_eps)
        self.head = Linear(dim, vocab_size)
        if tie_embeddings:
            self.head.weight = self.embedding.weight
        initialize(self, num_layers)

    def hidden_states(self, batch: Batch, cache: Sequence[KVCache] | None = None) -> Tensor:
        x = self.embedding(batch.tokens)
        rotation = rotation_at(batch.positions([each.length for each in cache or ()]), *self.rotary)
        if cache is None:
            attend = DocumentAttention(batch.lengths, x.device)
            for block, window in zip(self.blocks, self.windows, strict=True):
                x, _ = block(x, rotation, partial(attend, window=window))
            return self.norm(x)

        for each, length in zip(cache, batch.lengths, strict=True):
            each.reserve(length)
        for layer, (block, window) in enumerate(zip(self.blocks, self.windows, strict=True)):
            x, _ = block(x, rotation, partial(_attend_cached, cache, batch.lengths, layer, window))
        return self.norm(x)

    def new_cache(self, capacity: int | None = None) -> KVCache:
        heads, head_dim = self.config["num_kv_heads"], self.config["head_dim"]
        return KVCache(
            len(self.blocks), heads, capacity or self.config["max_positions"], head_dim, self.norm.weight
        )


def _attend_cached(
    caches: Sequence[KVCache], lengths: Sequence[int], layer: int, window: int | None, *projected: Tensor
) -> Tensor:
    if len(caches) == 1:
        query, key, value = projected
        return caches[0].attend(layer, query, key, value, window)
    documents = zip(caches, *(x.split(list(lengths)) for x in projected), strict=True)
    return torch.cat(
        [cache.attend(layer, query, key, value, window) for cache, query, key, value in documents]
    )
