"""Llama, with the variations that Mistral, Qwen2 and Qwen3 add to it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from lmexp.checks import Count, Positive, Rate, UserError
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import Linear
from lmexp.models.attention import DocumentAttention
from lmexp.models.base import LanguageModel
from lmexp.models.layers import Block, RMSNorm, SwiGLU, check_sizes, initialize
from lmexp.models.llama.architecture import StandardLlama
from lmexp.models.llama.attention import Attention, KVCache, attend_cached
from lmexp.models.rotary import rotary_frequencies, rotation_at


class Llama(LanguageModel):
    """`windows` has each layer's sliding window or None. `family` is the model_type that it is saved as."""

    model_type = "llama"
    architecture = StandardLlama()
    reads_shared_starts = True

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
        attention_dim = head_dim * num_heads if head_dim else dim
        check_sizes(attention_dim, num_heads, vocab_size=vocab_size, num_layers=num_layers)
        head_dim = head_dim or dim // num_heads
        if num_heads % kv_heads:
            raise UserError(
                f"model.num_heads ({num_heads}) must be a multiple of model.num_kv_heads ({kv_heads})."
            )
        if head_dim % 2:
            raise UserError(f"Rotary positions need an even model.dim / model.num_heads, not {head_dim}.")
        derived = {"num_kv_heads": kv_heads, "mlp_dim": mlp_dim, "head_dim": head_dim}
        for name, value in derived.items():
            if name in self.config and self.config[name] is None:  # a subclass may not have this argument
                self.config[name] = value
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.max_positions: int = max_positions
        self.windows = windows or [None] * num_layers
        # Not a buffer: it must stay fp32 when the model is cast.
        self.rotary = rotary_frequencies(head_dim, rope_theta, rope_scaling)

        qkv_bias = attention_bias or family == "qwen2"
        qk_norm_eps = norm_eps if family == "qwen3" else None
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
        if cache is None and any(batch.shared):
            return self._with_shared_starts(x, rotation, batch)
        if cache is None:
            attend = DocumentAttention(batch.lengths, x.device)
            for block, window in zip(self.blocks, self.windows, strict=True):
                x, _ = block(x, rotation, partial(attend, window=window))
            return self.norm(x)

        for each, length in zip(cache, batch.lengths, strict=True):
            each.reserve(length)
        for layer, (block, window) in enumerate(zip(self.blocks, self.windows, strict=True)):
            x, _ = block(x, rotation, partial(attend_cached, cache, batch.lengths, layer, window))
        return self.norm(x)

    def _with_shared_starts(self, x: Tensor, rotation: Tensor, batch: Batch) -> Tensor:
        """Runs a prefix that documents share through the linear layers once. Only attention sees whole documents."""
        distinct, places = batch.distinct_rows()
        documents = DocumentAttention(batch.lengths, x.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            query, key, value = (each.index_select(0, places) for each in (query, key, value))
            return documents(query, key, value, window).index_select(0, distinct)

        x = x.index_select(0, distinct)
        rotation = rotation.index_select(0, distinct)
        for block, window in zip(self.blocks, self.windows, strict=True):
            x, _ = block(x, rotation, partial(attend, window=window))
        return self.norm(x).index_select(0, places)

    def new_cache(self, capacity: int | None = None) -> KVCache:
        capacity = capacity or self.max_positions
        return KVCache(len(self.blocks), self.kv_heads, capacity, self.head_dim, like=self.norm.weight)
