"""Llama, with a choice of parts that covers Mistral, Qwen2 and Qwen3."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import Count, Positive, Rate, UserError
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import Linear
from lmexp.models.attention import DocumentAttention
from lmexp.models.base import LanguageModel, record_argument
from lmexp.models.cache_pool import CachePool
from lmexp.models.layers import Block, RMSNorm, check_sizes, initialize
from lmexp.models.llama.architecture import StandardLlama
from lmexp.models.llama.attention import build_attention
from lmexp.models.llama.cache import BlockPool, KVCache
from lmexp.models.llama.cached_attention import CachedAttention
from lmexp.models.parts import (
    PART_KEYS,
    Part,
    as_setting,
    build_mlp,
    norm_factory,
    per_layer,
    reset_user_parts,
)
from lmexp.models.rotary import complete_scaling, extended_scaling, rotary_frequencies, rotation_at

Windows = Count | list[Count | None] | None
# Called as attend(query, key, value, layer=…, window=…), on (tokens, heads, head_dim).
LayerAttend = Callable[..., Tensor]


class Llama(LanguageModel):
    """`windows`, `mlp` and `attention` take a list too, which is repeated over the layers.

    `family` is the model_type that it is saved as, if that can hold its other settings.
    """

    model_type = "llama"
    architecture = StandardLlama()
    reads_shared_starts = True
    is_thread_safe = compiles_well = True
    code_keys = PART_KEYS
    optional_keys: tuple[str, ...] = (*PART_KEYS, "qk_norm", "logit_softcap", "windows", "rope_scaling")
    default_norm: type[RMSNorm] = RMSNorm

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
        windows: Windows = None,
        family: str = "llama",
        qk_norm: bool | None = None,
        mlp: Part | list[Part] | None = None,
        attention: Part | list[Part] | None = None,
        norm: Part | None = None,
        logit_softcap: Positive | None = None,
    ) -> None:
        super().__init__()
        kv_heads, mlp_width = num_kv_heads or num_heads, mlp_dim or 3 * dim
        attention_dim = head_dim * num_heads if head_dim else dim
        check_sizes(attention_dim, num_heads, vocab_size=vocab_size, num_layers=num_layers)
        self.kv_heads, self.head_dim = kv_heads, head_dim or dim // num_heads
        if num_heads % kv_heads:
            raise UserError(
                f"model.num_heads ({num_heads}) must be a multiple of model.num_kv_heads ({kv_heads})."
            )
        if self.head_dim % 2:
            raise UserError(
                f"Rotary positions need an even model.dim / model.num_heads, not {self.head_dim}."
            )
        self.max_positions: int = max_positions
        self.windows = per_layer(windows, num_layers)
        self._rope_theta, self._norm_eps, self._logit_softcap = rope_theta, norm_eps, logit_softcap
        scaling = complete_scaling(rope_scaling, max_positions)

        record_argument(self, "num_kv_heads", None, kv_heads)
        record_argument(self, "mlp_dim", None, mlp_width)
        record_argument(self, "head_dim", None, self.head_dim)
        if windows:
            record_argument(self, "windows", windows, self.windows)
        if rope_scaling:
            record_argument(self, "rope_scaling", rope_scaling, scaling)
        for key, part in zip(PART_KEYS, (mlp, attention, norm), strict=True):
            record_argument(self, key, part, as_setting(part))

        make_norm = norm_factory(norm, norm_eps, self.default_norm)
        has_qk_norm = family == "qwen3" if qk_norm is None else qk_norm
        attention_options = {
            "qkv_bias": attention_bias or family == "qwen2",
            "output_bias": attention_bias,
            "qk_norm": partial(self.default_norm, eps=norm_eps) if has_qk_norm else None,
        }
        self.embedding = nn.Embedding(vocab_size, dim)
        self.blocks = nn.ModuleList()
        attentions, mlps = per_layer(attention, num_layers), per_layer(mlp, num_layers)
        sizes = dim, num_heads, kv_heads, self.head_dim
        for layer in range(num_layers):
            own_attention = build_attention(attentions[layer], *sizes, **attention_options)
            own_mlp = build_mlp(mlps[layer], dim, mlp_width, mlp_bias)
            self.blocks.append(Block(own_attention, own_mlp, dim, make_norm, dropout))
        self.norm = make_norm(dim)
        self.head = Linear(dim, vocab_size)
        if tie_embeddings:
            self.head.weight = self.embedding.weight
        # It follows the model's device and dtype, which no weight does for sure once layers are quantized.
        self.cache_like: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self._set_rotary(scaling)
        initialize(self, num_layers)
        reset_user_parts(self)

    def hidden_states(self, batch: Batch, cache: Sequence[KVCache] | None = None) -> Tensor:
        x = self.input_states(batch.tokens)
        rotation = rotation_at(batch.positions([each.length for each in cache or ()]), *self.rotary)
        if cache is not None:
            return self.run_blocks(x, rotation, CachedAttention(cache, batch.lengths))

        documents = DocumentAttention(batch.lengths, x.device)
        if not any(batch.shared):
            return self.run_blocks(x, rotation, partial(_attend_packed, documents))
        # A prefix that documents share goes through the linear layers once. Only attention sees whole documents.
        distinct, places = batch.distinct_rows()
        attend = partial(_attend_shared, documents, distinct, places)
        hidden = self.run_blocks(x.index_select(0, distinct), rotation.index_select(0, distinct), attend)
        return hidden.index_select(0, places)

    def input_states(self, tokens: Tensor) -> Tensor:
        """The first block's input, (tokens, dim)."""
        return self.embedding(tokens)

    def run_blocks(self, x: Tensor, rotation: Tensor, attend: LayerAttend) -> Tensor:
        """Every block, and the final norm. `attend` decides which keys there are: a document's, or a cache's."""
        for layer, (block, window) in enumerate(zip(self.blocks, self.windows, strict=True)):
            x, _ = block(x, rotation, partial(attend, layer=layer, window=window))
        return self.norm(x)

    def new_cache(self, capacity: int | None = None) -> KVCache:
        return self._block_pool(sys.maxsize).allocate(capacity or self.max_positions)

    def new_pool(self, memory_bytes: int) -> CachePool:
        has_own_cache = type(self).new_cache is not Llama.new_cache
        return super().new_pool(memory_bytes) if has_own_cache else self._block_pool(memory_bytes)

    def _block_pool(self, memory_bytes: int) -> BlockPool:
        return BlockPool(len(self.blocks), self.kv_heads, self.head_dim, self.cache_like, memory_bytes)

    def set_context(
        self, max_positions: int | None, rope_scaling: dict[str, Any] | None = None, windows: Windows = None
    ) -> None:
        if rope_scaling is not None:
            scaling, max_positions = extended_scaling(
                rope_scaling, max_positions, self._rope_scaling, self.max_positions
            )
            self._set_rotary(scaling)
            self.config["rope_scaling"] = scaling
        if windows is not None:
            self.windows = self.config["windows"] = per_layer(windows, len(self.blocks))
        super().set_context(max_positions)

    def _set_rotary(self, scaling: dict[str, Any] | None) -> None:
        self._rope_scaling = scaling
        # Not a buffer: it must stay fp32 when the model is cast.
        self.rotary = rotary_frequencies(self.head_dim, self._rope_theta, scaling)


def _attend_packed(
    documents: DocumentAttention, *projected: Tensor, layer: int, window: int | None
) -> Tensor:
    query, key, value = projected
    return documents(query, key, value, window)


def _attend_shared(
    documents: DocumentAttention,
    distinct: Tensor,
    places: Tensor,
    *projected: Tensor,
    layer: int,
    window: int | None,
) -> Tensor:
    query, key, value = (each.index_select(0, places) for each in projected)
    return documents(query, key, value, window).index_select(0, distinct)
