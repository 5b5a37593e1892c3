"""Llama's grouped-query attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.kernels.matmul import Linear
from lmexp.models.parts import Part, build_part, find_class
from lmexp.models.rotary import rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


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
