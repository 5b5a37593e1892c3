"""LuminaV's one-pass step for CUDA, in Triton."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmexp.kernels import luminav_rule as rule

BLOCK = 2048
BOUND_RATIO = tl.constexpr(rule.BOUND_RATIO)
BOUND_FLOOR = tl.constexpr(rule.BOUND_FLOOR)
JUMP_WEIGHT = tl.constexpr(rule.JUMP_WEIGHT)
FIRST_MULTIPLIER = tl.constexpr(rule.HASH_MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(rule.HASH_MULTIPLIERS[1])


def fused_updates(updates: list[rule.Update]) -> list[Tensor]:
    return [_launch(update) for update in updates]


def _launch(update: rule.Update) -> Tensor:
    param, info = update.param, torch.finfo(update.param.dtype)
    blocks = triton.cdiv(param.numel(), BLOCK)
    agreeing = torch.empty(blocks, dtype=torch.int32, device=param.device)
    if blocks:
        with torch.cuda.device_of(param):
            _update[(blocks,)](
                param,
                update.grad.contiguous(),
                update.exp_avg,
                update.exp_avg if update.exp_avg_sq is None else update.exp_avg_sq,
                update.mask_scale,
                agreeing,
                param.numel(),
                update.noise_key + 2**32,  # always typed as 64 bits, so the kernel compiles once
                *update.scalars(),
                info.eps,
                info.smallest_normal,
                TWO_BUFFERS=update.exp_avg_sq is not None,
                CAUTIOUS=update.cautious,
                BOUND=update.bound,
                ROUND=param.dtype != torch.float32,
                SIZE=BLOCK,
            )
    return agreeing.sum()


@triton.jit
def _tanh(x):
    """The 7/6 Padé approximant, as on the CPU."""
    x = tl.minimum(tl.maximum(x, -4.97), 4.97)
    y = x * x
    return x * (135135 + y * (17325 + y * (378 + y))) / (135135 + y * (62370 + y * (3150 + y * 28)))


@triton.jit
def _round_stochastically(value, noise, type_eps, type_smallest):
    noise = (noise ^ (noise >> 16)) * FIRST_MULTIPLIER
    noise = (noise ^ (noise >> 15)) * SECOND_MULTIPLIER
    uniform = (noise >> 16).to(tl.float32) / 65536
    binade = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    spacing = tl.maximum(binade, type_smallest) * type_eps
    units = tl.div_rn(tl.abs(value), spacing)
    below = tl.floor(units)
    size = tl.where(units - below + uniform >= 1, below + 1, below) * spacing
    return tl.where(value == 0, 0.0, tl.where(value < 0, -size, size))


@triton.jit(do_not_specialize=["noise_key"])
def _update(
    params, grads, exp_avg, exp_avg_sq, mask_scale, agreeing, count, noise_key,
    lr, decay, beta1, rest1, beta2, rest2, eps, momentum_scale, variance_scale, type_eps, type_smallest,
    TWO_BUFFERS: tl.constexpr, CAUTIOUS: tl.constexpr, BOUND: tl.constexpr, ROUND: tl.constexpr,
    SIZE: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    inside = i < count
    p = tl.load(params + i, inside, other=0).to(tl.float32)
    g = tl.load(grads + i, inside, other=0).to(tl.float32)
    g = tl.where(tl.abs(g) < float("inf"), g, 0.0)
    old = tl.load(exp_avg + i, inside, other=0)
    m = beta1 * old + rest1 * g
    tl.store(exp_avg + i, m, inside)
    nesterov = beta1 * m + rest1 * g
    if TWO_BUFFERS:
        v = beta2 * tl.load(exp_avg_sq + i, inside, other=0) + rest2 * (g - m) * (g - m)
        tl.store(exp_avg_sq + i, v, inside)
        direction = _tanh(nesterov * momentum_scale / (tl.sqrt(v) * variance_scale + eps))
    else:
        spread = beta1 * beta1 * tl.abs(old) + (1 - beta1 * beta1) * tl.abs(g)
        direction = nesterov / (spread + JUMP_WEIGHT * tl.abs(g - old) + eps)

    agrees = direction * g > 0
    tl.store(agreeing + tl.program_id(0), tl.sum(agrees.to(tl.int32)))
    change = lr * direction
    if CAUTIOUS:
        change = tl.where(agrees, change * tl.load(mask_scale), 0.0)
    if BOUND:
        limit = BOUND_RATIO * tl.sqrt(p * p + BOUND_FLOOR)
        change = limit * _tanh(change / limit)
    p = p * decay - change
    if ROUND:
        p = _round_stochastically(p, (i + noise_key).to(tl.uint32), type_eps, type_smallest)
    tl.store(params + i, p.to(params.dtype.element_ty), inside)
