"""Pads tensors to a few fixed sizes, for devices such as Apple's MPS that compile a matmul for each shape."""

import torch.nn.functional as F
from torch import Tensor


def compiles_each_shape(x: Tensor) -> bool:
    return not (x.is_cpu or x.is_cuda)


def bucket(size: int, per_octave: int) -> int:
    """Rounds `size` up to one of `per_octave` (a power of 2) evenly spaced sizes between two powers of 2."""
    step = max((1 << size.bit_length()) // (2 * per_octave), 1)
    return -(-size // step) * step


def padded(x: Tensor, dim: int, size: int, value: float = 0) -> Tensor:
    missing = size - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing), value=value) if missing else x
