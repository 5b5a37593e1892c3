"""Muon (Jordan et al., 2024), scaled as by Liu et al. (2025) so that AdamW's lr and weight decay carry over."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lmexp.checks import NonNegative, Positive, Rate
from lmexp.optim.adamw import AdamW
from lmexp.optim.combined import Combined

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
UPDATE_RMS = 0.2  # about that of AdamW's
BATCH_ELEMENTS = 1 << 25  # of the matrices that are orthogonalized at once


class Muon(Combined):
    """Matrices get an orthogonalized momentum. Embeddings, the head, adapters and vectors get AdamW.

    A group says which it holds in its "role". Without one, every parameter of two dimensions is a matrix.
    One of three dimensions is a stack of matrices, such as experts, and each is updated as if it stood alone.
    """

    groups_by_role = True

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.1,
        momentum: Rate = 0.95,
        betas: tuple[Rate, Rate] = (0.9, 0.95),
        eps: Positive = 1e-8,
    ) -> None:
        given: list[Any] = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        matrix_groups, other_groups = [], []
        for group in groups:
            members = list(group["params"])
            holds_matrices = group.get("role", "matrix") == "matrix"
            if matrices := [param for param in members if holds_matrices and _is_matrix(param)]:
                matrix_groups.append(group | {"params": matrices})
            if others := [param for param in members if not holds_matrices or not _is_matrix(param)]:
                other_groups.append(group | {"params": others})
        parts: list[torch.optim.Optimizer] = []
        if matrix_groups:
            parts.append(_Orthogonalized(matrix_groups, lr, weight_decay, momentum))
        if other_groups:
            parts.append(AdamW(other_groups, lr, betas, eps, weight_decay))
        super().__init__(parts)


class _Orthogonalized(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, lr: float, weight_decay: float, momentum: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    by_shape[param.shape[:-2], tuple(sorted(param.shape[-2:])), param.device].append(param)
            for params in by_shape.values():
                count = max(BATCH_ELEMENTS // params[0].numel(), 1)
                for start in range(0, len(params), count):
                    self._update(params[start : start + count], group)

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        """Orthogonalizes matrices of one shape, or its transpose, as one batch."""
        directions = [_wide(_whole(self._nesterov(param, group["momentum"]))) for param in params]
        stacked = torch.stack(directions)
        updates = orthogonalize(stacked.flatten(0, -3)).view(stacked.shape)
        rate = group["lr"] * UPDATE_RMS * math.sqrt(max(params[0].shape[-2:]))
        for param, update in zip(params, updates, strict=True):
            update = update if update.shape == param.shape else update.mT
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.add_(_sharded_like(param, update.to(param.dtype)), alpha=-rate)

    def _nesterov(self, param: Tensor, momentum: float) -> Tensor:
        assert param.grad is not None
        state = self.state[param]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(param)
        state["momentum_buffer"].lerp_(param.grad, 1 - momentum)
        return param.grad.lerp(state["momentum_buffer"], momentum)


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz steps bring the singular values of each wide matrix of (matrices, rows, columns) near 1."""
    # bf16 is enough, but only a GPU from Ampere on is sure to be fast in it.
    has_bf16 = x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)
    x = x.to(torch.bfloat16 if has_bf16 else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _is_matrix(param: Tensor) -> bool:
    """Or a stack of matrices. A convolution's kernel has three dimensions too, and is neither."""
    if param.ndim == 3:
        return min(param.shape[1:]) > 1 and getattr(param, "is_stack", True)
    return param.ndim == 2


def _wide(matrix: Tensor) -> Tensor:
    return matrix.mT if matrix.shape[-2] > matrix.shape[-1] else matrix


def _whole(tensor: Any) -> Tensor:
    """Under FSDP each process has some rows, and the iteration needs all."""
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def _sharded_like(param: Any, whole: Tensor) -> Tensor:
    if not hasattr(param, "device_mesh"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.contiguous(), param.device_mesh, param.placements, src_data_rank=None)
