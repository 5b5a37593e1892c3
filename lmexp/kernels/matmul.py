"""Matrix products through the faster of torch's two CPU libraries.

torch sends fp32 products to MKL, which on AMD processors runs at half of oneDNN's rate and leaves a
matrix-vector product to one core. Everywhere else these functions are torch's own.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_WORK = 100_000  # multiply-adds; below this the call costs more than it saves
EXACT_ROWS = 16  # decoding meets few row counts, so they need no rounding


@cache
def _prefers_onednn() -> bool:
    cpu = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and cpu.exists() and "AuthenticAMD" in cpu.read_text()


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= MIN_WORK
        and _prefers_onednn()
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _rounded_up(x: Tensor) -> Tensor:
    """With zero rows up to one of a few sizes, since oneDNN generates code for each shape that it meets."""
    rows = len(x)
    missing = -rows % (16 if rows <= 256 else 64) if rows > EXACT_ROWS else 0
    return torch.cat([x, x.new_zeros(missing, x.shape[1])]) if missing else x.contiguous()


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x. oneDNN copies its left operand to transpose it, so that should be the narrower one."""
    if grad.shape[1] <= x.shape[1] or len(x) < x.shape[1]:
        return _onednn(grad.T, x.T)
    return _onednn(x.T, grad.T).T.contiguous()


def linear_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x (rows, in) and weight (out, in), from that of x @ weight.T."""
    if not _suits_onednn(x, weight):
        return grad @ weight, grad.T @ x
    padded = _rounded_up(grad)
    return _onednn(padded, weight.T)[: len(grad)], _weight_gradient(padded, _rounded_up(x))


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(_rounded_up(x), weight)[: len(x)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return linear_gradients(grad, *ctx.saved_tensors)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    if x.ndim != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight, bias).unflatten(0, x.shape[:-1])
    if torch.is_grad_enabled():
        product = _OneDnnLinear.apply(x, weight)
    else:
        product = _onednn(x, weight) if len(x) <= EXACT_ROWS else _onednn(_rounded_up(x), weight)[: len(x)]
    return product if bias is None else product + bias


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
