import pytest
import torch

from lmexp.models.grids import Int4Grid
from lmexp.quant.gptq import gptq


def correlated(tokens, width):
    return (torch.randn(tokens, width) + torch.randn(tokens, 8) @ torch.randn(8, width)) * torch.rand(width)


def naive_gptq(weight, hessian, grid):
    """Optimal brain quantization in a fixed order, inverting the remaining Hessian afresh for each column."""
    scales, zeros = grid.ranges(weight, hessian.diagonal())
    weight, hessian = weight.double().clone(), hessian.double()
    left = sorted(range(len(hessian)), key=lambda column: -hessian[column, column])
    hessian = hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    values = torch.empty_like(weight)
    while left:
        column, group = left[0], left[0] // grid.group_size
        scale, zero = scales[:, group], 0 if zeros is None else zeros[:, group]
        values[:, column] = ((weight[:, column] / scale).round() + zero).clamp(-8, 7)
        inverse = hessian[left][:, left].inverse()
        weight[:, left] -= torch.outer(
            weight[:, column] - (values[:, column] - zero) * scale, inverse[0] / inverse[0, 0]
        )
        left.pop(0)
    return values


@pytest.mark.parametrize("symmetric", [True, False])
def test_it_chooses_the_integers_of_a_naive_solver(symmetric):
    weight, x, grid = torch.randn(40, 288), correlated(1000, 288), Int4Grid(32, symmetric)
    same_rows = (gptq(weight, x.T @ x, grid).values == naive_gptq(weight, x.T @ x, grid)).all(1)
    assert same_rows.sum() >= 37  # one tie that fp32 breaks the other way changes the rest of its row


def test_it_beats_rounding_on_inputs_that_it_has_not_seen():
    weight, (x, unseen), grid = torch.randn(64, 128), correlated(4000, 128).chunk(2), Int4Grid(64)
    solved, rounded = gptq(weight, x.T @ x, grid), grid.nearest(weight, x.square().sum(0))
    errors = [(unseen @ (each.dequantize() - weight).T).norm() for each in (solved, rounded)]
    assert errors[0] < 0.6 * errors[1]


def test_uncorrelated_inputs_leave_plain_rounding():
    weight, importance, grid = torch.randn(16, 64), torch.rand(64), Int4Grid(32)
    assert torch.equal(gptq(weight, importance.diag(), grid).values, grid.nearest(weight, importance).values)


@pytest.mark.parametrize("fault", ["dead inputs", "three tokens", "all dead", "indefinite"])
def test_a_singular_hessian_is_damped_further(fault):
    weight, x = torch.randn(16, 64), correlated(3 if fault == "three tokens" else 200, 64)
    x[:, : {"dead inputs": 20, "all dead": 64}.get(fault, 0)] = 0
    hessian = x.T @ x
    if fault == "indefinite":  # as rounding can leave it; 1% damping does not mend this
        hessian = torch.ones(64, 64) - 0.05 * torch.eye(64)
    error = (gptq(weight, hessian, Int4Grid(32)).dequantize() - weight).norm() / weight.norm()
    assert error < 0.25
