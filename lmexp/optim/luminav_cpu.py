"""LuminaV's one-pass step for CPUs. numba brings its own compiler, and caches the result."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32, uint32
from torch import Tensor

from lmexp.optim.luminav_rule import BOUND_FLOOR, BOUND_RATIO, HASH_MULTIPLIERS, JUMP_WEIGHT, Update

PART = 1 << 20  # elements per task, so that threads share a large embedding
TANH_LIMIT = 4.97  # where the 7/6 Padé approximant of tanh reaches 1
LARGEST = float(np.finfo(np.float32).max)
# Not "nnan" or "ninf", which would delete the test for non-finite gradients.
COMPILE: dict[str, Any] = {
    "fastmath": {"contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "cache": True,
}


def fused_updates(updates: list[Update]) -> list[Tensor]:
    owners, tasks = [], list[tuple[Any, ...]]()
    for owner, update in enumerate(updates):
        m = _flat(update.exp_avg)
        v = m if update.exp_avg_sq is None else _flat(update.exp_avg_sq)
        arrays = _flat(update.param), _flat(update.grad.to(update.param.dtype).contiguous()), m, v
        scalars = np.array([*update.scalars(), update.mask_scale.item()], dtype=np.float32)
        kernel = _kernel(
            update.exp_avg_sq is not None, update.cautious, update.bound, arrays[0].itemsize == 2
        )
        for start in range(0, len(m), PART):
            parts = [array[start : start + PART] for array in arrays]
            tasks.append((kernel, *parts, scalars, np.uint32((update.noise_key + start) % 2**32)))
            owners.append(owner)

    agreeing = [0] * len(updates)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Waking threads costs more than a tiny model's whole step.
        each = pool.map if sum(update.param.numel() for update in updates) > 2 * PART else map
        for owner, count in zip(owners, each(lambda task: task[0](*task[1:]), tasks), strict=True):
            agreeing[owner] += count
    return list(torch.tensor(agreeing).unbind())


def _flat(tensor: Tensor) -> np.ndarray:
    """A view for numba, which sees bf16 as its 16 bits."""
    return tensor.view(-1).view(torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype).numpy()


@numba.njit(inline="always", **COMPILE)
def _tanh(x: Any) -> Any:
    x = min(max(x, float32(-TANH_LIMIT)), float32(TANH_LIMIT))
    y = x * x
    above = float32(135135) + y * (float32(17325) + y * (float32(378) + y))
    below = float32(135135) + y * (float32(62370) + y * (float32(3150) + y * float32(28)))
    return x * above / below


@numba.njit(inline="always", **COMPILE)
def _from_bf16(bits: Any) -> Any:
    return np.uint32(uint32(bits) << uint32(16)).view(np.float32)


@numba.njit(inline="always", **COMPILE)
def _to_bf16(value: Any, noise: Any) -> Any:
    noise = uint32((noise ^ (noise >> uint32(16))) * uint32(HASH_MULTIPLIERS[0]))
    noise = uint32((noise ^ (noise >> uint32(15))) * uint32(HASH_MULTIPLIERS[1]))
    return uint32(np.float32(value).view(np.uint32) + (noise >> uint32(16))) >> uint32(16)


@cache
def _kernel(two_buffers: bool, cautious: bool, bound: bool, bf16: bool) -> Any:
    """A loop with the options compiled in. One float64 or one real branch would stop it vectorizing."""

    @numba.njit(**COMPILE)
    def update(params: Any, grads: Any, exp_avg: Any, exp_avg_sq: Any, scalars: Any, noise_key: Any) -> Any:
        lr, decay, beta1, rest1, beta2, rest2, eps, momentum_scale, variance_scale, mask_scale = scalars
        agreeing = int32(0)
        for i in range(len(params)):
            if bf16:
                p, g = _from_bf16(params[i]), _from_bf16(grads[i])
            else:
                p, g = params[i], grads[i]
            g = g if abs(g) <= float32(LARGEST) else float32(0)
            old = exp_avg[i]
            m = beta1 * old + rest1 * g
            exp_avg[i] = m
            nesterov = beta1 * m + rest1 * g
            if two_buffers:
                v = beta2 * exp_avg_sq[i] + rest2 * (g - m) * (g - m)
                exp_avg_sq[i] = v
                direction = _tanh(nesterov * momentum_scale / (np.sqrt(v) * variance_scale + eps))
            else:
                spread = beta1 * beta1 * abs(old) + (float32(1) - beta1 * beta1) * abs(g)
                direction = nesterov / (spread + float32(JUMP_WEIGHT) * abs(g - old) + eps)
            change = lr * direction
            if cautious:
                agrees = direction * g > float32(0)
                agreeing = int32(agreeing + int32(agrees))
                change = change * mask_scale if agrees else float32(0)
            if bound:
                limit = float32(BOUND_RATIO) * np.sqrt(p * p + float32(BOUND_FLOOR))
                change = limit * _tanh(change / limit)
            p = p * decay - change
            if bf16:
                params[i] = _to_bf16(p, uint32(noise_key + uint32(i)))
            else:
                params[i] = p
        return agreeing

    return update
