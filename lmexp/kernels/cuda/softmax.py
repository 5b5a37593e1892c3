"""The fused loss on CUDA: one launch, with a program for each row."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


def cross_entropy_(
    logits: Tensor, targets: Tensor, softmax_weight: float, z_weight: float, target_weight: float
) -> tuple[Tensor, Tensor]:
    losses, logsumexp = logits.new_empty(2, len(logits))
    weights = float(softmax_weight), float(z_weight), float(target_weight)
    if len(logits):
        with torch.cuda.device_of(logits):
            _row[(len(logits),)](
                logits,
                targets.contiguous(),
                losses,
                logsumexp,
                *weights,
                IDS=logits.shape[1],
                SIZE=BLOCK,
                num_warps=8,
            )
    return losses, logsumexp


@triton.jit
def _row(
    logits, targets, losses, logsumexps, softmax_weight, z_weight, target_weight,
    IDS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, target = logits + index * IDS, tl.load(targets + index)
    peak, total, picked = -3e38, 0.0, 0.0
    for start in range(0, IDS, SIZE):  # the sum is scaled down whenever a larger logit turns up
        i = start + tl.arange(0, SIZE)
        x = tl.load(row + i, i < IDS, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
        picked += tl.sum(tl.where(i == target, x, 0.0))
        peak = higher
    logsumexp = peak + tl.log(total)
    scale = softmax_weight + 2 * z_weight * logsumexp
    for start in range(0, IDS, SIZE):
        i = start + tl.arange(0, SIZE)
        x = tl.load(row + i, i < IDS, other=0.0)
        tl.store(row + i, scale * tl.exp(x - logsumexp) - tl.where(i == target, target_weight, 0.0), i < IDS)
    is_known = (target >= 0) & (target < IDS)  # a kernel cannot raise an error
    tl.store(losses + index, tl.where(is_known, logsumexp - picked, float("nan")))
    tl.store(logsumexps + index, logsumexp)
