"""RMSNorm. On a CPU torch's own is a chain of elementwise steps, with twice as many in its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample, with_gradients


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if is_plain and x.numel() and SHORT_NORM.works(x.device):
        return _RmsNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _RmsNorm(torch.autograd.Function):
    """Reuses torch's fused LayerNorm backward with a mean of 0, and corrects the one term that differs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight))
        inverse_rms = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(inverse_rms), inverse_rms, weight, None,
            [True, ctx.needs_input_grad[1], False],
        )  # fmt: skip
        # LayerNorm centres x, so its backward subtracts each row's mean of grad · weight. Add that back.
        x_grad.addcmul_((grad @ weight)[..., None], inverse_rms, value=1 / len(weight))
        return x_grad, weight_grad, None


def _try_norm(device: torch.device) -> Pairs:
    if device.type != "cpu":
        raise Unavailable("it is for CPUs")
    return with_gradients(
        lambda x, weight: _RmsNorm.apply(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 0.1),
        sample(device, torch.float32, (3, 5, 24), (24,)),
    )


SHORT_NORM = FastPath("The short RMSNorm", _try_norm)
