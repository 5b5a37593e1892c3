"""From logits to the cross-entropy and its gradient, in one pass where the device has a kernel for that."""

from collections.abc import Callable

import torch
from torch import Tensor

from lmexp.kernels.compiled import check_triton
from lmexp.kernels.fast_path import FastPath, Pairs, sample

Kernel = Callable[[Tensor, Tensor, float, float, float], tuple[Tensor, Tensor]]


def cross_entropy_(
    logits: Tensor,
    targets: Tensor,
    softmax_weight: float = 1.0,
    z_weight: float = 0.0,
    target_weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy and logsumexp. The fp32 `logits` (rows, vocabulary) are overwritten with

    (softmax_weight + 2·z_weight·logsumexp)·softmax(logits) − target_weight·one_hot(targets).
    """
    is_fused = logits.is_contiguous() and FUSED_LOSS.works(logits.device)
    kernel = _fused_kernel(logits.device) if is_fused else _plain
    return kernel(logits, targets, softmax_weight, z_weight, target_weight)


def _plain(
    logits: Tensor, targets: Tensor, softmax_weight: float, z_weight: float, target_weight: float
) -> tuple[Tensor, Tensor]:
    picked = logits.gather(1, targets[:, None])[:, 0]
    max_logit = logits.amax(1)
    sum_exp = logits.sub_(max_logit[:, None]).exp_().sum(1)
    logsumexp = max_logit + sum_exp.log()
    logits.mul_(((softmax_weight + 2 * z_weight * logsumexp) / sum_exp)[:, None])
    logits.scatter_add_(1, targets[:, None], logits.new_full((len(logits), 1), -target_weight))
    return logsumexp - picked, logsumexp


def _fused_kernel(device: torch.device) -> Kernel:
    if device.type == "cpu":
        from lmexp.kernels.cpu.softmax import cross_entropy_ as on_cpu

        return on_cpu
    from lmexp.kernels.cuda.softmax import cross_entropy_ as on_cuda

    return on_cuda


def _try_fused(device: torch.device) -> Pairs:
    if device.type != "cpu":
        check_triton(device)
    results = []
    for kernel in _fused_kernel(device), _plain:
        [logits] = sample(device, torch.float32, (3, 5000))
        targets = torch.tensor([0, 4999, 77], device="cpu").to(device)
        results.append([*kernel(logits.mul_(4), targets, 1.5, 0.1, 0.5), logits])
    return list(zip(*results, strict=True))


FUSED_LOSS = FastPath("The fused loss", _try_fused, missed_on=("cuda",))
