"""matmuls through the faster of torch's two CPU libraries.

torch sends fp32 matmuls to MKL, which on AMD processors uses no AVX-512, and leaves a
matrix-vector product to one core. Elsewhere these functions are torch's own, with rows added
where a device compiles for each shape.
"""

import platform
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample
from lmexp.kernels.shapes import bucket, compiles_each_shape, padded

MIN_WORK = 100_000  # multiply-adds; below this the call costs more than it saves
ROW_BUCKETS = 4  # for each doubling, so that under a fifth of the rows are padding
EXACT_ROWS = 16  # decoding meets few row counts, so they need no rounding


@cache
def _prefers_onednn() -> bool:
    cpu = Path("/proc/cpuinfo")
    description = cpu.read_text(encoding="utf-8") if cpu.exists() else platform.processor()
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in description


@cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= MIN_WORK
        and _prefers_onednn()
        and (has_avx512() or x.numel() <= EXACT_ROWS * x.shape[-1])  # else MKL is the faster
        and not torch.is_autocast_enabled("cpu")
        and ONEDNN.works(x.device)
    )


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch multiplies `x`: that of autocast, or else its own."""
    is_mixed = torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_mixed else x.dtype


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _rounded_up(x: Tensor) -> Tensor:
    """Pads with zero rows to one of a few sizes, since oneDNN generates code for each shape that it meets."""
    rows = len(x)
    multiple = 16 if rows <= 256 else 64
    if rows <= EXACT_ROWS or rows % multiple == 0:
        return x.contiguous()
    return torch.cat([x, x.new_zeros(-rows % multiple, x.shape[1])])


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x. oneDNN copies its left operand to transpose it, so that should be the narrower one."""
    if grad.shape[1] <= x.shape[1] or len(x) < x.shape[1]:
        return _onednn(grad.T, x.T)
    return _onednn(x.T, grad.T).T.contiguous()


def linear_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x (rows, in) and weight (out, in), from that of x @ weight.T."""
    if _suits_onednn(x, weight):
        return _onednn_gradients(grad, x, weight)
    if not compiles_each_shape(x):
        return grad @ weight, grad.T @ x
    filled = _in_bucket(grad, 0)
    return (filled @ weight)[: len(x)], filled.T @ _in_bucket(x, 0)


def _onednn_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    filled = _rounded_up(grad)
    return _onednn(filled, weight.T)[: len(grad)], _weight_gradient(filled, _rounded_up(x))


def _try_onednn(device: torch.device) -> Pairs:
    if device.type != "cpu" or not _prefers_onednn():
        raise Unavailable("only AMD processors gain from it")
    x, weight, grad = sample(device, torch.float32, (70, 40), (50, 40), (70, 50))
    found = _onednn(x, weight), *_onednn_gradients(grad, x, weight)
    return list(zip(found, (x @ weight.T, grad @ weight, grad.T @ x), strict=True))


ONEDNN = FastPath("oneDNN's matmul", _try_onednn)


def _in_bucket(x: Tensor, dim: int) -> Tensor:
    return padded(x, dim, bucket(x.shape[dim], ROW_BUCKETS))


def batched_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """(batch, rows, in) @ (batch, in, out)"""
    if compiles_each_shape(x):
        return torch.bmm(_in_bucket(x, 1), weight)[:, : x.shape[1]]
    return torch.bmm(x, weight)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn(_rounded_up(x), weight)[: len(x)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        if x is None:  # the weight is frozen
            return _onednn(_rounded_up(grad), weight.T)[: len(grad)], None
        return linear_gradients(grad, x, weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (compiles_each_shape(x) or _suits_onednn(x, weight)):
        return F.linear(x, weight, bias)
    if x.ndim != 2:
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        return linear(rows, weight, bias).reshape(*x.shape[:-1], len(weight))
    if not x.is_cpu:
        return F.linear(_in_bucket(x, 0), weight, bias)[: len(x)]
    if torch.is_grad_enabled():
        output = _OneDnnLinear.apply(x, weight)
    else:
        output = _onednn(x, weight) if len(x) <= EXACT_ROWS else _onednn(_rounded_up(x), weight)[: len(x)]
    return output if bias is None else output + bias


def add_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """total + x @ weight.T. It may overwrite `total`, which saves two passes over memory."""
    is_plain = (
        x.is_cpu
        and x.ndim == 2
        and total.dtype == x.dtype == weight.dtype
        and not torch.is_autocast_enabled("cpu")
    )
    if is_plain and total._base is None:  # autograd would copy the whole of a view's base
        return total.addmm_(x, weight.T)
    return total + linear(x, weight)


class Linear(nn.Linear):
    parameter_role: str  # set where it is not that of an ordinary matrix

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)

    @classmethod
    def from_weights(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        """A weight that is already a parameter is shared, so that tied weights stay tied."""
        with torch.device("meta"):
            layer = cls(weight.shape[1], len(weight))
        layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.contiguous())
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
