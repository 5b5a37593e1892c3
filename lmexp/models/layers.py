"""The layers that XoneLM and Llama share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmexp.checks import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH, UserError, check_limit
from lmexp.kernels.matmul import Linear
from lmexp.kernels.norm import rms_norm

INIT_STD = 0.02


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.to(self.weight.dtype), self.weight, self.eps)


class WeightlessRMSNorm(RMSNorm):
    """Its weight is a constant 1 that is neither trained nor saved, so RMSNorm's kernels serve it too."""

    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__(dim, eps)
        del self.weight
        self.register_buffer("weight", torch.ones(dim), persistent=False)


class GatedMLP(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, hidden_dim, bias)
        self.up_proj = Linear(dim, hidden_dim, bias)
        self.down_proj = Linear(hidden_dim, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))

    def activation(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class MLP(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, bias: bool = False) -> None:
        super().__init__()
        self.up_proj = Linear(dim, hidden_dim, bias)
        self.down_proj = Linear(hidden_dim, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))

    def activation(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class SwiGLU(GatedMLP):
    def activation(self, x: Tensor) -> Tensor:
        return F.silu(x)


class GeGLU(GatedMLP):
    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class ReLU2(MLP):
    def activation(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class GELU(MLP):
    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class Block(nn.Module):
    """Pre-norm attention, then an MLP, on (tokens, dim).

    The attention module has `project` and `output`, which treat each token alone, and `attend`, which handles
    documents and caches. `attend` is not compiled, so batches with any document lengths share the same graphs.
    """

    def __init__(
        self,
        attention: nn.Module,
        mlp: nn.Module,
        dim: int,
        make_norm: Callable[[int], nn.Module],
        dropout: float,
    ) -> None:
        super().__init__()
        self.attention_norm = make_norm(dim)
        self.attention: Any = attention
        self.mlp_norm = make_norm(dim)
        self.mlp = mlp
        self.dropout = dropout
        self.recompute = False  # activation checkpointing
        self.compiled: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def forward(self, x: Tensor, rotation: Tensor | None, *context: Any) -> tuple[Tensor, Any]:
        """The new x, and whatever the attention keeps for later tokens."""
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._forward, x, rotation, *context, use_reentrant=False)
        return self._forward(x, rotation, *context)

    def compile_around_attention(self, dynamic: bool = False) -> None:
        """`dynamic` leaves every size open. A user's part may break the graph, or give each expert other rows."""
        compile_half: Callable[..., Any] = (
            partial(torch.compile, dynamic=True) if dynamic else _for_any_length
        )
        self.compiled = compile_half(Block._before_attention), compile_half(Block._after_attention)

    def _forward(self, x: Tensor, rotation: Tensor | None, *context: Any) -> tuple[Tensor, Any]:
        # torch would compile extra graphs for a single token and for evaluation, which is not worth the time.
        if self.compiled and self.training and len(x) > 1:
            before_attention, after_attention = self.compiled
        else:
            before_attention, after_attention = Block._before_attention, Block._after_attention
        # The queries, and the keys and values or their latents.
        projections = before_attention(self, x, rotation)
        attended, kept = self.attention.attend(*projections, *context)
        return after_attention(self, x, attended), kept

    def _before_attention(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        return self.attention.project(self.attention_norm(x), rotation)

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._dropped(self.attention.output(attended))
        return x + self._dropped(self.mlp(self.mlp_norm(x)))

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


def _for_any_length(half: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles with a dynamic number of tokens. Every other size is fixed."""
    compiled = torch.compile(half, dynamic=False)

    def call(block: Block, *tensors: Tensor | None) -> Any:
        for tensor in tensors:
            if tensor is not None:
                torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(block, *tensors)

    return call


def check_sizes(dim: int, num_heads: int, **counts: int) -> None:
    limits = {"vocab_size": MAX_VOCAB_SIZE, "num_layers": MAX_LAYERS}
    for name, value in {"dim": dim, "num_heads": num_heads, **counts}.items():
        if value < 1:
            raise UserError(f"model.{name} must be at least 1, not {value}.")
        check_limit(f"model.{name}", value, limits.get(name, MAX_WIDTH))
    if dim % num_heads:
        raise UserError(
            f"model.dim ({dim}) must be a multiple of model.num_heads ({num_heads}). Change either."
        )


def initialize(model: nn.Module, num_layers: int) -> None:
    """Draws normal weights. Those that write to the residual stream are scaled down with depth, as in GPT-2."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            is_output = name.endswith((".o_proj", ".down_proj")) or hasattr(module, "writes_to_residual")
            depth = math.sqrt(2 * num_layers) if is_output else 1
            nn.init.normal_(module.weight, std=INIT_STD / depth)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
