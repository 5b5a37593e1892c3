"""Attention that reads keys and values where they lie in a pool of blocks, without gathering them first."""

import numpy as np
import torch
from torch import Tensor

from lmexp.kernels.attention import plain_attention
from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample


def paged_attention(
    query: Tensor,
    stored: Tensor,
    tables: np.ndarray,
    positions: np.ndarray,
    block_tokens: int,
    window: int | None,
) -> Tensor:
    """`query` is (tokens, heads, head_dim), and `stored` (2, kv heads, slots, head_dim). Each token has a table."""
    from lmexp.kernels.cpu import attention  # imported late, since it loads numba

    attended = query.detach().clone(memory_format=torch.contiguous_format)
    attention.attend_all(
        attended.numpy(), stored.detach().numpy(), tables, positions, block_tokens, window or 0
    )
    return attended


def _try_paged(device: torch.device, dtype: torch.dtype) -> Pairs:
    if device.type != "cpu" or dtype != torch.float32:
        raise Unavailable("it is for fp32 on a CPU")
    query, stored = sample(device, dtype, (1, 4, 24), (2, 2, 12, 24))
    found = paged_attention(query, stored, np.array([[2, 0, 1]]), np.array([6]), 4, window=6)
    keys, values = stored[:, :, [9, 10, 11, 0, 1, 2]].repeat_interleave(2, dim=1)
    return [(found, plain_attention(query.transpose(0, 1), keys, values).transpose(0, 1))]


CPU_PAGED_ATTENTION = FastPath("Attention over a pool of blocks", _try_paged)
