"""Calls torch's attention kernels, avoiding the inputs on which they are slow or known to be wrong."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample, with_gradients
from lmexp.kernels.shapes import bucket, compiles_each_shape, padded
from lmexp.runtime.hardware import upload

SHORTEST_BUCKET = 16
FEW_QUERIES = 8  # up to here MPS has a kernel for decoding, so they are not padded
LARGEST_FLASH_HEAD = 256


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """All are (documents, heads, length, head_dim). `mask` is boolean or a bias. Heads may share their keys."""
    if query.is_cpu:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )
    # Of the GPU kernels only flash takes grouped heads, and it takes no mask. And the memory-efficient one is
    # wrong at some lengths for keys with a stride of 0.
    key, value = (_for_each_head(x, query.shape[1]) for x in (key, value))
    attend = _fused if FUSED_ATTENTION.works(query.device, query.dtype, query.shape[-1]) else plain_attention
    if not compiles_each_shape(query):
        return attend(query, key, value, mask, causal, scale)
    documents, _, queries, _ = query.shape
    return attend(*_in_buckets(query, key, value, mask, causal), causal, scale)[:documents, :, :queries]


def avoid_cudnn_attention() -> None:
    """cuDNN plans anew for every shape, and ragged batches keep bringing new ones.

    The switch stays off, since a block that is recomputed in the backward pass must get the same kernel.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    scores = (query * (scale or query.shape[-1] ** -0.5) @ key.mT).float()
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).to(value.dtype) @ value


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] != heads:
        return x.repeat_interleave(heads // x.shape[1], dim=1)
    return x.clone(memory_format=torch.contiguous_format) if 0 in x.stride() else x


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    avoid_cudnn_attention()
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)


def _in_buckets(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Pads the inputs to one of a few shapes. No real query sees a padding key."""
    documents = bucket(len(query), 1)
    queries, keys = (max(bucket(x.shape[2], 2), SHORTEST_BUCKET) for x in (query, key))
    if not causal:
        if query.shape[2] <= FEW_QUERIES:
            queries = query.shape[2]
        if mask is None:
            mask = query.new_ones(1, key.shape[2], dtype=torch.bool)
        # One row of the mask may stand for all queries.
        mask = mask.expand(*mask.shape[:-2], query.shape[2], key.shape[2])
        seen, hidden = (1, 0) if mask.dtype == torch.bool else (0, -math.inf)
        mask = padded(padded(mask, mask.ndim - 2, queries, seen), mask.ndim - 1, keys, hidden)
        if mask.ndim == 4 and len(mask) > 1:
            mask = padded(mask, 0, documents, seen)
    query = padded(padded(query, 2, queries), 0, documents)
    key, value = (padded(padded(x, 2, keys), 0, documents) for x in (key, value))
    return query, key, value, mask


def _try_fused(device: torch.device, dtype: torch.dtype, head_dim: int) -> Pairs:
    """At lengths just past a kernel's blocks, where its faults tend to lie."""
    *inputs, bias = sample(device, dtype, *[(2, 2, 65, head_dim)] * 3, (1, 2, 65, 65))
    pairs = list(with_gradients(partial(_fused, causal=True), partial(plain_attention, causal=True), inputs))
    for mask, queries in (bias, 65), (bias[0, 0] < 1, 65), (bias[:, :, :1], 1):
        masked = partial(_fused, mask=mask), partial(plain_attention, mask=mask)
        pairs += with_gradients(*masked, [inputs[0][:, :, :queries], *inputs[1:]])
    return pairs


def document_edges(lengths: Sequence[int], device: torch.device) -> Tensor:
    return upload(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, window: int | None
) -> Tensor:
    """Causal, within each document, in one call of flash attention. All are (tokens, heads, head_dim)."""
    from torch.nn.attention.varlen import varlen_attn

    key, value = (_for_each_head(x, query.shape[1]) for x in (key, value))
    reach = (-1, 0) if window is None else (window - 1, 0)  # keys before and after the query; -1 is all
    return varlen_attn(query, key, value, edges, edges, longest, longest, window_size=reach)  # type: ignore[return-value]


def _check_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("it needs an NVIDIA GPU from Ampere on")
    if not torch.backends.cuda.is_flash_attention_available():
        raise Unavailable("this build of torch has no flash attention")
    if dtype == torch.float32 or head_dim % 8 or head_dim > LARGEST_FLASH_HEAD:
        raise Unavailable(
            f"it needs half precision, and a head size that 8 divides, up to {LARGEST_FLASH_HEAD}"
        )


def _try_packed(device: torch.device, dtype: torch.dtype, head_dim: int, is_windowed: bool) -> Pairs:
    _check_flash(device, dtype, head_dim)
    lengths, window = (65, 1, 30), 20 if is_windowed else None
    owners = torch.arange(3).repeat_interleave(torch.tensor(lengths))
    places = torch.arange(sum(lengths))
    distance = places[:, None] - places
    visible = ((owners[:, None] == owners) & (distance >= 0) & (distance < (window or math.inf))).to(device)

    def plain(*inputs: Tensor) -> Tensor:
        query, key, value = (x.transpose(0, 1) for x in inputs)
        return plain_attention(query, key, value, visible).transpose(0, 1)

    fast = partial(packed_attention, edges=document_edges(lengths, device), longest=65, window=window)
    return with_gradients(fast, plain, sample(device, dtype, *[(sum(lengths), 2, head_dim)] * 3))


FUSED_ATTENTION = FastPath("Fused attention", _try_fused)
PACKED_ATTENTION = FastPath("Flash attention over packed documents", _try_packed, missed_on=("cuda",))
