"""Which of LuminaV's kernels updates a tensor."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lmexp.kernels.compiled import check_triton
from lmexp.kernels.fast_path import FastPath, Pairs, sample
from lmexp.kernels.luminav_rule import Update, eager_updates

# A kernel applies the updates, and returns how many entries of each tensor pass the cautious mask.
Kernel = Callable[[list[Update]], list[Tensor]]


def has_fused_kernel(update: Update) -> bool:
    param = update.param
    tensors = (each for each in (param, update.exp_avg, update.exp_avg_sq) if each is not None)
    is_dense = all(
        each.is_contiguous() and (each.shape, each.device) == (param.shape, param.device) for each in tensors
    )
    dtypes = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.bfloat16, torch.float16)}
    return is_dense and param.dtype in dtypes.get(param.device.type, ())


def fastest_kernel(update: Update) -> Kernel:
    device, options = update.param.device, (update.exp_avg_sq is not None, update.cautious, update.bound)
    works = has_fused_kernel(update) and FUSED_LUMINAV.works(device, update.param.dtype, *options)
    return _fused_kernel(device) if works else eager_updates


def _fused_kernel(device: torch.device) -> Kernel:
    if device.type == "cpu":
        from lmexp.kernels.cpu import luminav as luminav_cpu

        return luminav_cpu.fused_updates
    from lmexp.kernels.cuda import luminav as luminav_cuda

    return luminav_cuda.fused_updates


def _try_fused(
    device: torch.device, dtype: torch.dtype, two_buffers: bool, cautious: bool, bound: bool
) -> Pairs:
    if device.type != "cpu":
        check_triton(device)
    results = []
    for kernel in _fused_kernel(device), eager_updates:
        param, grad, exp_avg, exp_avg_sq = sample(device, torch.float32, *[(2500,)] * 4)
        before = (0.02 * param).to(dtype)
        update = Update(
            before.clone(), grad.to(dtype), exp_avg, exp_avg_sq.square() if two_buffers else None, param.new_ones(()),
            step=3, lr=0.01, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1, tau=0.8, cautious=cautious, bound=bound,
            noise_key=5,
        )  # fmt: skip
        other = copy.deepcopy(replace(update, lr=0.02))  # a kernel takes many tensors at once
        _, agreeing = kernel([other, update])
        # In half precision a weight may be rounded the other way, which is most of one step.
        moved = update.param - before if dtype == torch.float32 else update.param
        results.append([moved, update.exp_avg, agreeing.float()])
    return list(zip(*results, strict=True))


FUSED_LUMINAV = FastPath("LuminaV's fused step", _try_fused, missed_on=("cuda",))
