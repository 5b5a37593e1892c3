"""Which of LuminaV's kernels updates a tensor."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample
from lmexp.kernels.luminav_rule import Update, eager_update

Kernel = Callable[[list[Update]], list[Tensor]]  # gives each tensor's count of agreeing entries


def eager_updates(updates: list[Update]) -> list[Tensor]:
    return [eager_update(update) for update in updates]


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
        from lmexp.kernels import luminav_cpu

        return luminav_cpu.fused_updates
    from lmexp.kernels import luminav_cuda

    return luminav_cuda.fused_updates


def _check_triton(device: torch.device) -> None:
    """Triton builds its launcher on first use, with tools that many images lack."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 5):
        raise Unavailable("it needs a CPU, or an NVIDIA GPU from Turing on")
    if not find_spec("triton"):
        raise Unavailable("Triton is not installed")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise RuntimeError("Triton needs a C compiler; install gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("Triton needs Python.h; install Python's headers, as in python3-dev")


def _try_fused(
    device: torch.device, dtype: torch.dtype, two_buffers: bool, cautious: bool, bound: bool
) -> Pairs:
    if device.type != "cpu":
        _check_triton(device)
    results = []
    for kernel in _fused_kernel(device), eager_updates:
        param, grad, exp_avg, exp_avg_sq = sample(device, torch.float32, *[(2500,)] * 4)
        before = (0.02 * param).to(dtype)
        update = Update(
            before.clone(), grad.to(dtype), exp_avg, exp_avg_sq.square() if two_buffers else None, param.new_ones(()),
            step=3, lr=0.01, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1, tau=0.8, cautious=cautious, bound=bound,
            noise_key=5,
        )  # fmt: skip
        [agreeing] = kernel([update])
        # In half precision a weight may be rounded the other way, which is most of one step.
        moved = update.param - before if dtype == torch.float32 else update.param
        results.append([moved, update.exp_avg, agreeing.float()])
    return list(zip(*results, strict=True))


FUSED_LUMINAV = FastPath("LuminaV's fused step", _try_fused)
