"""GPTQ (Frantar et al. 2022): round a column at a time, and let the later columns make up for its error."""

import torch
from torch import Tensor

from lmexp.kernels.matmul import linear
from lmexp.models.grids import Int4Grid, QuantizedWeight

DAMPING = 0.01  # of the Hessian's mean diagonal
BLOCK_COLUMNS = 128  # their errors reach the columns behind them in one matmul


def gptq(weight: Tensor, hessian: Tensor, grid: Int4Grid) -> QuantizedWeight:
    """For weight (out, in) and its inputs' Σ x xᵀ (in, in).

    Columns go by falling diagonal. The groups' ranges are fixed beforehand, so that order needs no storing.
    """
    scales, zeros = grid.ranges(weight, hessian.diagonal())
    order = hessian.diagonal().argsort(descending=True, stable=True)
    carry = _error_carry(hessian[order][:, order])
    groups = (order // grid.group_size).tolist()
    steps = scales.T.contiguous().unbind()
    offsets = (torch.zeros_like(scales) if zeros is None else zeros.float()).T.contiguous()
    lows, highs = (-8 - offsets).unbind(), (7 - offsets).unbind()

    columns = weight.T[order].contiguous()  # (in, out); each becomes its level less the zero point
    for start in range(0, len(columns), BLOCK_COLUMNS):
        end = min(start + BLOCK_COLUMNS, len(columns))
        errors = columns.new_empty(end - start, len(weight))
        for done, index in enumerate(range(start, end)):
            group = groups[index]
            wanted = torch.addmv(columns[index], errors[:done].T, carry[index, start:index], alpha=-1)
            level = torch.div(wanted, steps[group], out=columns[index])
            level.round_().clamp_(lows[group], highs[group])
            torch.addcmul(wanted, level, steps[group], value=-1, out=errors[done])
        if end < len(columns):
            columns[end:] -= linear(carry[end:, start:end], errors.T)
    values = columns.add_(offsets[groups]).to(torch.int8)[order.argsort()].T.contiguous()
    return QuantizedWeight(grid, values, scales, zeros)


def _error_carry(hessian: Tensor) -> Tensor:
    """[j, i] is how much of column i's error a later column j takes: U[i, j] / U[i, i], where H⁻¹ = UᵀU."""
    identity = torch.eye(len(hessian), device=hessian.device)
    hessian = hessian / hessian.diagonal().mean().clamp(min=torch.finfo(hessian.dtype).tiny)
    damping = DAMPING
    while True:  # a singular Hessian, from dead inputs or little data, is damped until it factors
        # Factoring from the last column back gives H = U⁻¹U⁻ᵀ, which spares inverting H itself.
        lower, failed = torch.linalg.cholesky_ex((hessian + damping * identity).flip(0, 1))
        if not failed:
            break
        damping *= 10
        if damping > len(hessian) ** 2 * 100:  # no finite Hessian gets here
            raise ValueError("The Hessian is not finite.")
    upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    return (upper / upper.diagonal()[:, None]).T.contiguous()
