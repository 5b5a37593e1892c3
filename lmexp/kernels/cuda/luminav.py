"""LuminaV's one-pass step for CUDA, in Triton."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmexp.kernels import luminav_rule as rule
from lmexp.runtime.hardware import upload
from lmexp.runtime.seeds import HASH_MULTIPLIERS

BLOCK = 2048
BOUND_RATIO = tl.constexpr(rule.BOUND_RATIO)
BOUND_FLOOR = tl.constexpr(rule.BOUND_FLOOR)
JUMP_WEIGHT = tl.constexpr(rule.JUMP_WEIGHT)
FIRST_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[1])


def fused_updates(updates: list[rule.Update]) -> list[Tensor]:
    """One launch for all tensors of one device and type that have the same options."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, each in enumerate(updates):
        kind = each.param.device, each.param.dtype, each.exp_avg_sq is None, each.cautious, each.bound
        groups[kind].append(index)
    agreeing: dict[int, Tensor] = {}
    for indices in groups.values():
        agreeing.update(zip(indices, _launch([updates[index] for index in indices]), strict=True))
    return [agreeing[index] for index in range(len(updates))]


def _launch(updates: list[rule.Update]) -> Tensor:
    """The kernel finds each tensor by its address in a table."""
    first, device = updates[0], updates[0].param.device
    grads = [each.grad.to(each.param.dtype).contiguous() for each in updates]
    rows = []
    for each, grad in zip(updates, grads, strict=True):
        second_moment = each.exp_avg if each.exp_avg_sq is None else each.exp_avg_sq
        addresses = [x.data_ptr() for x in (each.param, grad, each.exp_avg, second_moment, each.mask_scale)]
        rows.append([*addresses, each.param.numel(), each.noise_key])
    blocks = _blocks(tuple(each.param.numel() for each in updates), device)
    agreeing = torch.zeros(len(updates), dtype=torch.int64, device=device)
    info = torch.finfo(first.param.dtype)
    if len(blocks):
        with torch.cuda.device_of(first.param):
            _update[(len(blocks),)](
                first.param,
                blocks,
                upload(torch.tensor(rows, device="cpu"), device),
                upload(
                    torch.tensor([each.scalars() for each in updates], dtype=torch.float32, device="cpu"),
                    device,
                ),
                agreeing,
                info.eps,
                info.smallest_normal,
                TWO_BUFFERS=first.exp_avg_sq is not None,
                CAUTIOUS=first.cautious,
                BOUND=first.bound,
                ROUND=first.param.dtype != torch.float32,
                SIZE=BLOCK,
            )
    return agreeing


@lru_cache(maxsize=16)
def _blocks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """(programs, 2): the tensor of each, and its first element there."""
    pairs = [(owner, start) for owner, size in enumerate(sizes) for start in range(0, size, BLOCK)]
    return torch.tensor(pairs, dtype=torch.int64, device="cpu").to(device)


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


@triton.jit
def _update(
    like, blocks, tensors, scalars, agreeing, type_eps, type_smallest,
    TWO_BUFFERS: tl.constexpr, CAUTIOUS: tl.constexpr, BOUND: tl.constexpr, ROUND: tl.constexpr,
    SIZE: tl.constexpr,
):  # fmt: skip
    """`like` only gives the type of the weights."""
    owner = tl.load(blocks + 2 * tl.program_id(0))
    i = tl.load(blocks + 2 * tl.program_id(0) + 1) + tl.arange(0, SIZE)
    row, own = tensors + 7 * owner, scalars + 9 * owner
    params = tl.load(row).to(tl.pointer_type(like.dtype.element_ty))
    grads = tl.load(row + 1).to(tl.pointer_type(like.dtype.element_ty))
    exp_avg = tl.load(row + 2).to(tl.pointer_type(tl.float32))
    exp_avg_sq = tl.load(row + 3).to(tl.pointer_type(tl.float32))
    mask_scale = tl.load(row + 4).to(tl.pointer_type(tl.float32))
    count, noise_key = tl.load(row + 5), tl.load(row + 6)
    lr, decay, beta1, rest1 = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    beta2, rest2, eps = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    momentum_scale, variance_scale = tl.load(own + 7), tl.load(own + 8)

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
    tl.atomic_add(agreeing + owner, tl.sum(agrees.to(tl.int64)))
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
