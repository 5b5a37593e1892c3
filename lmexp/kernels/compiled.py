"""Whether torch.compile and Triton work here. They need a C++ compiler on a CPU, and a C compiler on a GPU."""

import os
import shutil
import sysconfig
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample, with_gradients


def check_triton(device: torch.device) -> None:
    """Triton builds its launcher on first use, with tools that many images lack."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 5):
        raise Unavailable("it needs a CPU, or an NVIDIA GPU from Turing on")
    if not find_spec("triton"):
        raise Unavailable("Triton is not installed")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise RuntimeError("Triton needs a C compiler; install gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("Triton needs Python.h; install Python's headers, as in python3-dev")


def has_triton(device: torch.device) -> bool:
    with suppress(Unavailable, RuntimeError):
        check_triton(device)
        return True
    return False


def _small_layer(x: Tensor, weight: Tensor) -> Tensor:
    return x + F.silu(F.rms_norm(x, x.shape[-1:]) @ weight)


def _try_compiling(device: torch.device) -> Pairs:
    inputs = sample(device, torch.float32, (5, 32), (32, 32))
    return with_gradients(torch.compile(_small_layer), _small_layer, inputs)


COMPILING = FastPath("torch.compile", _try_compiling)
