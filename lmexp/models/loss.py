"""The one loss. Logits exist for a slice of the supervised positions at a time, and are never stored."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lmexp.models.matmul import linear, linear_gradients

SLICE_LOGITS = {"cpu": 1 << 25, "gpu": 1 << 27}  # fp32 entries at once


def logit_slices(hidden: Tensor, vocab_size: int) -> Iterator[slice]:
    """Runs of rows whose logits fit the budget."""
    rows = 1 << max(SLICE_LOGITS["cpu" if hidden.is_cpu else "gpu"] // vocab_size, 1).bit_length() - 1
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


def softmax_(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns (rows, vocabulary) logits into unnormalized probabilities, in place.

    Gives each row's cross-entropy, its logsumexp, and the sum of its entries.
    """
    picked = logits.gather(1, targets[:, None])[:, 0]
    peak = logits.amax(1)
    totals = logits.sub_(peak[:, None]).exp_().sum(1)
    logsumexp = peak + totals.log()
    return logsumexp - picked, logsumexp, totals


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, entropy_weight: float, z_weight: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Σ cross-entropy, Σ logsumexp², and the gradients of their weighted sum for `hidden` and `weight`."""
    entropy, z = hidden.new_zeros((2,), dtype=torch.float32)
    hidden_grad, weight_grad = torch.empty_like(hidden), None
    for rows in logit_slices(hidden, len(weight)):
        logits = linear(hidden[rows], weight).float()
        losses, logsumexp, totals = softmax_(logits, targets[rows])
        entropy, z = entropy + losses.sum(), z + logsumexp.square().sum()
        grad = logits.mul_(((entropy_weight + 2 * z_weight * logsumexp) / totals)[:, None])
        grad.scatter_add_(1, targets[rows, None], grad.new_full((len(grad), 1), -entropy_weight))
        hidden_grad[rows], part = linear_gradients(grad.to(weight.dtype), hidden[rows], weight)
        weight_grad = part.float() if weight_grad is None else weight_grad.add_(part)
    return entropy, z, hidden_grad, torch.zeros_like(weight) if weight_grad is None else weight_grad


class HeadLoss(torch.autograd.Function):
    """(Σ cross-entropy + z_weight·Σ z, Σ z) for hidden (targets, dim) and the head's weight.

    The first output's gradient is made in the forward pass, while each slice of logits is at hand. The
    second is rarely differentiated, and recomputes the logits when it is.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, z_weight: float
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        entropy, z, *gradients = _losses_and_gradients(hidden, weight, targets, 1.0, z_weight)
        ctx.save_for_backward(hidden, weight, targets, *gradients)
        ctx.set_materialize_grads(False)
        return entropy + z_weight * z, z

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor | None, z_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, *stored = ctx.saved_tensors
        # In fp32, because the incoming gradient carries fp16's loss scale.
        grads = [part.float() * (0 if total_grad is None else total_grad) for part in stored]
        if z_grad is not None:
            for grad, part in zip(
                grads, _losses_and_gradients(hidden, weight, targets, 0.0, 1.0)[2:], strict=True
            ):
                grad.add_(part.float() * z_grad)
        return *grads, None, None
