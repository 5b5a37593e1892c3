"""One LuminaV update of one tensor, in plain torch. The fused kernels compute the same."""

from dataclasses import dataclass

import torch
from torch import Tensor

BOUND_RATIO = 0.05  # a step is at most this share of the weight's size…
BOUND_FLOOR = 1e-4  # …which is taken as sqrt(p² + this)
JUMP_WEIGHT = 0.3  # buffer=1: how much a change of gradient slows the step
HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # of a 32-bit xorshift-multiply hash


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


def eager_update(update: Update) -> Tensor:
    """Apply the update, and count the entries whose direction agrees with the gradient."""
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
    return mask.sum()


def round_stochastically(values: Tensor, dtype: torch.dtype, noise_key: int) -> Tensor:
    """Round fp32 `values` to a neighbour in `dtype`, with the chances that leave their mean unchanged."""
    noise = (torch.arange(values.numel(), device=values.device) + noise_key) & 0xFFFFFFFF
    for shift, multiplier in zip((16, 15), HASH_MULTIPLIERS, strict=True):
        noise = ((noise ^ (noise >> shift)) * multiplier) & 0xFFFFFFFF
    uniform = (noise >> 16).view(values.shape) / 65536

    info = torch.finfo(dtype)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = binade.clamp(min=info.smallest_normal) * info.eps
    units = values.abs() / spacing
    below = units.floor()
    return ((below + (units - below + uniform >= 1)) * spacing).copysign_(values).to(dtype)
