"""The fused loss on a CPU: each row is finished while it is in the cache."""

from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32
from torch import Tensor

from lmexp.kernels.cpu.jit import VECTORIZED, exp

SMALLEST = -69.0  # of a log-probability; less would soon give subnormal numbers, which are slow to multiply


def cross_entropy_(
    logits: Tensor, targets: Tensor, softmax_weight: float, z_weight: float, target_weight: float
) -> tuple[Tensor, Tensor]:
    ids = targets.contiguous().numpy()
    if len(ids) and not 0 <= ids.min() <= ids.max() < logits.shape[1]:
        raise IndexError(f"A target lies outside the {logits.shape[1]} ids of the vocabulary.")
    weights = np.array([softmax_weight, z_weight, target_weight], np.float32)
    losses, logsumexp = torch.from_numpy(_rows(logits.detach().numpy(), ids, weights))
    return losses, logsumexp


@numba.njit(**VECTORIZED)
def _rows(logits: Any, targets: Any, weights: Any) -> Any:
    results = np.empty((2, len(logits)), np.float32)
    for index in range(len(logits)):
        row, target = logits[index], targets[index]
        peak, picked, total = _largest(row), row[target], float32(0)
        for i in range(len(row)):
            row[i] = exp(max(row[i] - peak, float32(SMALLEST)))
            total += row[i]
        logsumexp = peak + np.log(total)
        scale = (weights[0] + float32(2) * weights[1] * logsumexp) / total
        for i in range(len(row)):
            row[i] *= scale
        row[target] -= weights[2]
        results[0, index], results[1, index] = logsumexp - picked, logsumexp
    return results


@numba.njit(inline="always", **VECTORIZED)
def _largest(row: Any) -> Any:
    """Compared as integers, which vectorizes. With a negative number's other bits flipped, their order is the same."""
    bits, peak = row.view(np.int32), int32(-(2**31))
    for i in range(len(bits)):
        peak = max(peak, int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    return np.int32(peak ^ (peak >> 31 & 0x7FFFFFFF)).view(np.float32)
