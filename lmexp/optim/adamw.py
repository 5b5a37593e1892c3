"""torch's AdamW, with its fused kernel where that works."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from lmexp.checks import NonNegative, Positive, Rate
from lmexp.kernels.fast_path import FastPath, Pairs, sample


class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.95),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.1,
    ) -> None:
        given: list[Any] = list(params)
        groups = [each | {"params": _listed(each["params"])} for each in given if isinstance(each, dict)]
        first = next(iter(given), None)
        if groups:
            first = next((param for group in groups for param in group["params"]), None)
        if isinstance(first, tuple):  # a (name, parameter) pair from named_parameters()
            first = first[1]
        # None, unlike False, leaves torch free to choose its foreach kernel.
        fused = True if torch.is_tensor(first) and FUSED_ADAMW.works(first.device) else None
        betas = float(betas[0]), float(betas[1])
        super().__init__(groups or given, lr, betas, eps, weight_decay, fused=fused)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps this machine's choice of kernel, since the state may come from a machine that chose another."""
        groups = [group | {"fused": self.defaults["fused"]} for group in state_dict["param_groups"]]
        super().load_state_dict(state_dict | {"param_groups": groups})


def _listed(params: Any) -> list[Any]:
    return [params] if torch.is_tensor(params) else list(params)


def _try_fused(device: torch.device) -> Pairs:
    results = []
    for fused in True, False:
        param, *grads = sample(device, torch.float32, *[(1001,)] * 3)
        optimizer = torch.optim.AdamW([param], lr=0.5, weight_decay=0.1, fused=fused)
        for grad in grads:
            param.grad = grad
            optimizer.step()
        results.append(param)
    return [(results[0], results[1])]


FUSED_ADAMW = FastPath("Fused AdamW", _try_fused)
