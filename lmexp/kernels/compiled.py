"""Whether torch.compile works here. It needs a C++ compiler on a CPU, and Triton with a C compiler on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, sample, with_gradients


def _small_layer(x: Tensor, weight: Tensor) -> Tensor:
    return x + F.silu(F.rms_norm(x, x.shape[-1:]) @ weight)


def _try_compiling(device: torch.device) -> Pairs:
    inputs = sample(device, torch.float32, (5, 32), (32, 32))
    return with_gradients(torch.compile(_small_layer), _small_layer, inputs)


COMPILING = FastPath("torch.compile", _try_compiling)
