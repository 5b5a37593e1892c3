"""LuminaV's one-pass step for CPUs: one call for all tensors, whose parts torch's own threads take in turn."""

from collections import defaultdict
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import carray, float32, int32, uint32
from torch import Tensor

from lmexp.kernels.cpu import jit
from lmexp.kernels.cpu.jit import add_atomically, pointer
from lmexp.kernels.luminav_rule import BOUND_FLOOR, BOUND_RATIO, JUMP_WEIGHT, Update
from lmexp.runtime.seeds import HASH_MULTIPLIERS

PART = 1 << 18  # elements that a thread takes at a time
BLOCK = 256  # elements in a sweep, which stay in the first cache level
TANH_LIMIT = 4.97  # where the 7/6 Padé approximant of tanh reaches 1
LARGEST = float(np.finfo(np.float32).max)
# Not "nnan" or "ninf", which would delete the test for non-finite gradients.
COMPILE: dict[str, Any] = jit.COMPILE | {"fastmath": {"contract", "nsz"}}


def fused_updates(updates: list[Update]) -> list[Tensor]:
    grads = [update.grad.to(update.param.dtype).contiguous() for update in updates]
    scalars = np.array([(*each.scalars(), each.mask_scale.item()) for each in updates], dtype=np.float32)
    parts: dict[Any, list[tuple[int, ...]]] = defaultdict(list)
    for owner, (update, grad) in enumerate(zip(updates, grads, strict=True)):
        param, m, v, size = update.param, update.exp_avg, update.exp_avg_sq, update.param.numel()
        addresses = [tensor.data_ptr() for tensor in (param, grad, m, m if v is None else v)]
        kernel = _kernel(v is not None, update.cautious, update.bound, param.dtype == torch.bfloat16)
        for start in range(0, size, PART):
            parts[kernel].append((owner, *addresses, update.noise_key, start, min(start + PART, size)))

    threads = jit.use_torch_threads()
    agreeing = np.zeros(len(updates), np.int64)
    for kernel, table in parts.items():
        kernel(np.array(table, dtype=np.int64), scalars, agreeing, threads)
    return list(torch.from_numpy(agreeing).unbind())


@cache
def _kernel(two_buffers: bool, cautious: bool, bound: bool, bf16: bool) -> Any:
    """With the options compiled in. numba sees bf16 as its 16 bits."""
    stored = np.uint16 if bf16 else np.float32

    @numba.njit(parallel=True, **COMPILE)
    def update(parts: Any, scalars: Any, agreeing: Any, threads: int) -> int:
        taken = np.zeros(1, np.int64)
        for _ in numba.prange(threads):
            scratch = np.empty((2, BLOCK), np.float32)
            index = add_atomically(taken.ctypes.data, 1)
            while index < len(parts):
                owner, p, g, m, v, noise_key, first, end = parts[index]
                params, grads = carray(pointer(p), end, stored), carray(pointer(g), end, stored)
                ms, vs = carray(pointer(m), end, np.float32), carray(pointer(v), end, np.float32)
                count = 0
                for start in range(first, end, BLOCK):
                    at = slice(start, start + BLOCK)
                    count += _update_block(
                        params[at], grads[at], ms[at], vs[at], scratch, scalars[owner], noise_key + start,
                        two_buffers, cautious, bound,
                    )  # fmt: skip
                add_atomically(agreeing.ctypes.data + 8 * owner, count)
                index = add_atomically(taken.ctypes.data, 1)
        return taken[0]  # which keeps it alive while only its address is used

    return update


@numba.njit(inline="always", **COMPILE)
def _update_block(
    params: Any, grads: Any, exp_avg: Any, exp_avg_sq: Any, scratch: Any, scalars: Any, noise_key: int,
    two_buffers: bool, cautious: bool, bound: bool,
) -> Any:  # fmt: skip
    """Three short sweeps, since one long chain of divisions would leave the core idle.

    One float64 or one real branch would stop a sweep from vectorizing.
    """
    lr, decay, beta1, rest1, beta2, rest2, eps, momentum_scale, variance_scale, mask_scale = scalars
    moves, limits, agreeing = scratch[0], scratch[1], int32(0)
    for i in range(len(params)):  # the moments, and the direction before its tanh
        g, old = _read(grads[i]), exp_avg[i]
        g = g if abs(g) <= float32(LARGEST) else float32(0)
        m = beta1 * old + rest1 * g
        nesterov = beta1 * m + rest1 * g
        if two_buffers:
            v = beta2 * exp_avg_sq[i] + rest2 * (g - m) * (g - m)
            exp_avg_sq[i] = v
            direction = nesterov * momentum_scale / (np.sqrt(v) * variance_scale + eps)
        else:
            spread = beta1 * beta1 * abs(old) + (float32(1) - beta1 * beta1) * abs(g)
            direction = nesterov / (spread + float32(JUMP_WEIGHT) * abs(g - old) + eps)
        exp_avg[i] = m
        agrees = direction * g > float32(0)
        agreeing = int32(agreeing + int32(agrees))
        moves[i] = direction if agrees or not cautious else float32(0)
    rate = lr * mask_scale if cautious else lr
    for i in range(len(params)):  # the change, in units of its bound
        p = _read(params[i])
        limit = float32(BOUND_RATIO) * np.sqrt(p * p + float32(BOUND_FLOOR)) if bound else float32(1)
        limits[i] = limit
        moves[i] = rate * (_tanh(moves[i], limit) if two_buffers else moves[i] / limit)
    for i in range(len(params)):
        change = limits[i] * _tanh(moves[i], float32(1)) if bound else moves[i]
        params[i] = _rounded(_read(params[i]) * decay - change, params[i], uint32(noise_key + i))
    return agreeing


@numba.njit(inline="always", **COMPILE)
def _tanh(x: Any, divisor: Any) -> Any:
    """tanh(x) / divisor, in one division."""
    x = min(max(x, float32(-TANH_LIMIT)), float32(TANH_LIMIT))
    y = x * x
    above = float32(135135) + y * (float32(17325) + y * (float32(378) + y))
    below = float32(135135) + y * (float32(62370) + y * (float32(3150) + y * float32(28)))
    return x * above / (below * divisor)


@numba.njit(**COMPILE)
def _read(stored: Any) -> Any:
    if isinstance(stored, np.float32):
        return stored
    return np.uint32(uint32(stored) << uint32(16)).view(np.float32)


@numba.njit(**COMPILE)
def _rounded(value: Any, like: Any, noise: Any) -> Any:
    """Unchanged beside fp32. Else the bits of a bf16, chosen stochastically."""
    if isinstance(like, np.float32):
        return value
    noise = uint32((noise ^ (noise >> uint32(16))) * uint32(HASH_MULTIPLIERS[0]))
    noise = uint32((noise ^ (noise >> uint32(15))) * uint32(HASH_MULTIPLIERS[1]))
    return uint32(np.float32(value).view(np.uint32) + (noise >> uint32(16))) >> uint32(16)
