"""Causal attention over packed documents on a CPU. It skips the keys that are masked, forward and backward."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.attention import plain_attention
from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample, with_gradients

VECTOR = 16  # floats; a head is padded to a multiple of it
DTYPES = torch.float32, torch.bfloat16, torch.float16  # all are computed in fp32


class Pattern(NamedTuple):
    """A query sees the first `hub_size` keys of its document, and the `reach` keys that end with its own."""

    reach: int
    hub_size: int
    table: np.ndarray

    @classmethod
    def of(cls, bias: Tensor, kv_heads: int, hub_size: int = 0, hub_bias: float = 0.0) -> "Pattern":
        """`bias` (heads, reach) is added to a score, by the distance from its query to its key."""
        from lmexp.kernels.cpu.tiled_attention import bias_table

        return cls(bias.shape[1], hub_size, bias_table(bias.numpy(), hub_bias, kv_heads))


@lru_cache(maxsize=64)
def unbiased(heads: int, kv_heads: int, reach: int) -> Pattern:
    return Pattern.of(torch.zeros(heads, reach, device="cpu"), kv_heads)


def whole_reach(longest: int) -> int:
    """A reach that covers the longest document. Rounding it up lets ragged batches share their tables."""
    return 1 << longest.bit_length()


def edges_of(queries: Sequence[int], keys: Sequence[int]) -> np.ndarray:
    """From each document's number of queries and of keys. Its queries are those of its last keys."""
    starts = [list(itertools.accumulate(counts, initial=0)) for counts in (queries, keys)]
    return np.ascontiguousarray(np.array(starts, np.int64).T)


def suits_tiles(query: Tensor) -> bool:
    return query.is_cpu and query.dtype in DTYPES and TILED_ATTENTION.works(query.device)


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, edges: np.ndarray, pattern: Pattern, scale: float
) -> Tensor:
    """`query` and the result are (queries, heads, head_dim); `key` and `value` are (keys, kv_heads, head_dim)."""
    head_dim = query.shape[-1]
    # A user's attention part makes these tensors, and the kernel checks no bounds.
    fits_edges = edges[-1].tolist() == [len(query), len(key)]
    if (
        not fits_edges
        or key.shape != value.shape
        or key.shape[-1] != head_dim
        or query.shape[1] % key.shape[1]
    ):
        raise ValueError(f"Attention cannot take the shapes {[tuple(x.shape) for x in (query, key, value)]}.")
    if head_dim % VECTOR == 0:
        return _TiledAttention.apply(query, key, value, edges, pattern, scale)
    padded = [F.pad(x, (0, -head_dim % VECTOR)) for x in (query, key, value)]
    return _TiledAttention.apply(*padded, edges, pattern, scale)[..., :head_dim]


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, edges: np.ndarray, pattern: Pattern, scale: float
    ) -> Tensor:
        ctx.layout, ctx.values_are_keys = (edges, pattern, scale), value is key
        queries, keys = _in_fp32(query), _in_fp32(key.transpose(0, 1))
        values = keys if ctx.values_are_keys else _in_fp32(value.transpose(0, 1))
        output, logsumexp = torch.empty_like(queries), queries.new_empty(query.shape[:2])
        _solve([queries, keys, values, output, logsumexp], _parts(len(keys)), *ctx.layout)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, keys.to(key.dtype), values.to(value.dtype), output, logsumexp)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [_in_fp32(x) for x in (*ctx.saved_tensors, grad)]
        queries, keys = tensors[:2]
        parts = _parts(len(keys))
        query_grad, key_grads = torch.empty_like(queries), keys.new_zeros(parts, *keys.shape)
        value_grads = key_grads if ctx.values_are_keys else torch.zeros_like(key_grads)
        _solve([*tensors, query_grad, key_grads, value_grads], parts, *ctx.layout)
        value_grad = None if ctx.values_are_keys else _joined(value_grads)
        return query_grad, _joined(key_grads), value_grad, None, None, None


def _in_fp32(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _parts(kv_heads: int) -> int:
    """Enough that even one document gives each thread a task. Each part adds to key gradients of its own."""
    return math.ceil(torch.get_num_threads() / kv_heads) if kv_heads % torch.get_num_threads() else 1


def _joined(parts: Tensor) -> Tensor:
    return (parts.sum(0) if len(parts) > 1 else parts[0]).transpose(0, 1)


def _solve(tensors: list[Tensor], parts: int, edges: np.ndarray, pattern: Pattern, scale: float) -> None:
    from lmexp.kernels.cpu.tiled_attention import Problem, solve

    (queries, heads, head_dim), (kv_heads, keys, _) = tensors[0].shape, tensors[1].shape
    sizes = len(edges) - 1, queries, keys, heads, kv_heads, head_dim, pattern.hub_size, pattern.reach
    addresses = edges.ctypes.data, pattern.table.ctypes.data, *(x.data_ptr() for x in tensors)
    solve(Problem(*sizes, float(scale), parts, *addresses), torch.get_num_threads())


def _try_tiles(device: torch.device) -> Pairs:
    """Two documents with a hub, a window and a bias, of which the second continues earlier keys."""
    if device.type != "cpu":
        raise Unavailable("it is for CPUs")
    hub_size, reach, queries, keys = 3, 50, (61, 2), (64, 70)
    bias, *inputs = sample(device, torch.float32, (4, reach), (63, 4, 48), (134, 2, 48), (134, 2, 48))
    pattern = Pattern.of(bias, kv_heads=2, hub_size=hub_size, hub_bias=-1.0)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            places = torch.arange(len(k), device=device)
            distance = places[-len(q) :, None] - places
            is_seen = (distance >= 0) & (distance < reach)
            mask = torch.where(is_seen, bias[:, distance.clamp(0, reach - 1)], -math.inf)
            mask[:, :, :hub_size] = -1.0
            k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
            outputs.append(plain_attention(q, k, v, mask, scale=0.2))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def fast(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return tiled_attention(query, key, value, edges_of(queries, keys), pattern, scale=0.2)

    return with_gradients(fast, plain, inputs)


TILED_ATTENTION = FastPath("Tiled attention", _try_tiles)
