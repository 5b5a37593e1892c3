"""torch's AdamW with its fused kernel."""

import torch
from torch.optim.optimizer import ParamsT

from lmexp.checks import NonNegative, Positive, Rate


class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.95),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.1,
    ) -> None:
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, fused=True)
