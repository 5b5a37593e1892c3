"""Few shapes, for devices that compile a matmul anew for each one. Apple's MPS is such a device."""

import torch.nn.functional as F
from torch import Tensor


def compiles_each_shape(x: Tensor) -> bool:
    return not (x.is_cpu or x.is_cuda)


def bucket(size: int, per_octave: int) -> int:
    """The next of a few sizes, of which there are `per_octave` (a power of 2) from each power of 2 to the next."""
    step = max((1 << size.bit_length()) // (2 * per_octave), 1)
    return -(-size // step) * step


def padded(x: Tensor, dim: int, size: int, value: float = 0) -> Tensor:
    missing = size - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing), value=value) if missing else x
