"""LuminaV's update in plain torch. The fused kernels compute the same."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from lmexp.runtime.seeds import uniform_at

BOUND_RATIO = 0.05  # a step is at most this share of the weight's size…
BOUND_FLOOR = 1e-4  # …which is taken as sqrt(p² + this)
JUMP_WEIGHT = 0.3  # buffer=1: how much a change of gradient slows the step
JOINED_ELEMENTS = 1 << 21  # of the tensors that are updated as one


@dataclass
class Update:
    """Everything that a kernel reads. It changes `param` and the moments in place."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor | None  # None with buffer=1
    mask_scale: Tensor  # from earlier steps, which is why one pass is enough
    step: int
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    tau: float
    cautious: bool
    bound: bool
    noise_key: int  # element i is rounded with the hash of noise_key + i

    def scalars(self) -> tuple[float, ...]:
        """lr, decay, β1, 1−β1, β2, 1−β2, ε, and the bias corrections of n (with 1/τ) and of sqrt(v)."""
        beta1, beta2 = self.betas
        momentum_scale = 1 / (self.tau * (1 - beta1 ** (self.step + 1)))
        variance_scale = (1 - beta2**self.step) ** -0.5
        decay = 1 - self.lr * self.weight_decay
        return self.lr, decay, beta1, 1 - beta1, beta2, 1 - beta2, self.eps, momentum_scale, variance_scale


def eager_updates(updates: list[Update]) -> list[Tensor]:
    """Apply the updates, and count in each the entries whose direction agrees with the gradient.

    Small tensors with the same settings are joined, since each call costs a GPU more than their arithmetic does.
    """
    bundles: dict[Hashable, list[int]] = defaultdict(list)
    elements: dict[Hashable, int] = defaultdict(int)
    for index, each in enumerate(updates):
        kind = each.param.device, each.scalars(), each.exp_avg_sq is None, each.cautious, each.bound
        elements[kind] += each.param.numel()
        # In half precision, each tensor has rounding noise of its own.
        can_join = each.param.dtype == torch.float32 and 0 < each.param.numel() < JOINED_ELEMENTS
        bundle_key = (kind, elements[kind] // JOINED_ELEMENTS) if can_join else index
        bundles[bundle_key].append(index)
    agreeing: dict[int, Tensor] = {}
    for indices in bundles.values():
        bundle = [updates[index] for index in indices]
        counts = _apply_joined(bundle) if len(bundle) > 1 else [_apply(bundle[0]).sum()]
        agreeing.update(zip(indices, counts, strict=True))
    return [agreeing[index] for index in range(len(updates))]


def _apply_joined(updates: list[Update]) -> tuple[Tensor, ...]:
    sizes = tuple(each.param.numel() for each in updates)
    owners, lasts = _layout(sizes, updates[0].param.device)
    changed = [name for name in ("param", "exp_avg", "exp_avg_sq") if getattr(updates[0], name) is not None]
    flat = {
        name: torch.cat([getattr(each, name).flatten() for each in updates]) for name in (*changed, "grad")
    }
    flat["mask_scale"] = torch.stack([each.mask_scale for each in updates]).index_select(0, owners)
    mask = _apply(replace(updates[0], **flat))  # type: ignore[arg-type]
    for name in changed:
        tensors = [getattr(each, name) for each in updates]
        parts = [part.view(each.shape) for part, each in zip(flat[name].split(sizes), tensors, strict=True)]
        torch._foreach_copy_(tensors, parts)
    running = mask.cumsum(0).index_select(0, lasts)
    return running.diff(prepend=running.new_zeros(1)).unbind()


@lru_cache(maxsize=64)
def _layout(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """For joined tensors, the tensor that each element belongs to, and the index of each tensor's last element."""
    counts = torch.tensor(sizes, device="cpu")
    return torch.repeat_interleave(counts.int()).to(device), (counts.cumsum(0) - 1).to(device)


def _apply(update: Update) -> Tensor:
    """Updates one tensor. Returns the cautious mask: where the direction agrees with the gradient."""
    lr, decay, beta1, rest1, beta2, rest2, eps, momentum_scale, variance_scale = update.scalars()
    param, m, v = update.param.float(), update.exp_avg, update.exp_avg_sq
    grad = update.grad.float().nan_to_num(0.0, 0.0, 0.0)

    if v is None:
        spread = beta1**2 * m.abs() + (1 - beta1**2) * grad.abs() + JUMP_WEIGHT * (grad - m).abs()
    m.mul_(beta1).add_(grad, alpha=rest1)
    nesterov = beta1 * m + rest1 * grad
    if v is None:
        direction = nesterov / (spread + eps)
    else:
        v.mul_(beta2).add_((grad - m).square_(), alpha=rest2)
        direction = torch.tanh(nesterov * momentum_scale / (v.sqrt() * variance_scale + eps))

    mask = direction * grad > 0
    change = lr * direction * (mask * update.mask_scale if update.cautious else 1)
    if update.bound:
        limit = BOUND_RATIO * (param.square() + BOUND_FLOOR).sqrt_()
        change = limit * torch.tanh(change / limit)
    param = param * decay - change
    if update.param.dtype in (torch.bfloat16, torch.float16):
        param = round_stochastically(param, update.param.dtype, update.noise_key)
    update.param.copy_(param)
    return mask


def round_stochastically(values: Tensor, dtype: torch.dtype, noise_key: int) -> Tensor:
    """Round fp32 `values` to a neighbour in `dtype`, with the chances that leave their mean unchanged."""
    counters = torch.arange(values.numel(), device=values.device) + noise_key
    uniform = uniform_at(counters).view(values.shape)

    info = torch.finfo(dtype)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = binade.clamp(min=info.smallest_normal) * info.eps
    units = values.abs() / spacing
    below = units.floor()
    return ((below + (units - below + uniform >= 1)) * spacing).copysign_(values).to(dtype)
