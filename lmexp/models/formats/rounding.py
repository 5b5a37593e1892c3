"""Casts a fine-tuned model to 16 bits without rounding its update away.

A base from a 16-bit file lies exactly on that type's grid. If fine-tuning has moved a weight by less than half
the grid's spacing, the nearest value is the base's again. Stochastic rounding keeps the update on average, but it
has twice the squared error, so it is used only for such a model.
"""

import torch
from torch import Tensor, nn

from lmexp.models.formats.weights import rounded

# In spacings. Weights that are unrelated to the grid have a mean distance of 0.25 from it. Above this threshold,
# rounding to the nearest value loses at most 5% of an update.
CLOSE_TO_GRID = 0.245


@torch.no_grad()
def cast_keeping_update(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts an fp32 model in place."""
    if dtype.itemsize == 2 and _lies_close_to_grid(model, dtype):
        for name, param in model.named_parameters():
            param.copy_(rounded(param, dtype, name))
    model.to(dtype)


def _lies_close_to_grid(model: nn.Module, dtype: torch.dtype) -> bool:
    """Weights that are exactly on the grid do not count, since neither kind of rounding changes them."""
    total, count = 0.0, 0
    for param in model.parameters():
        distances = _distances_to_grid(param.float(), dtype)
        total += distances.sum().item()
        count += int(distances.count_nonzero())
    return total < CLOSE_TO_GRID * count


def _distances_to_grid(weight: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    binade = weight.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
    return (weight - weight.to(dtype)).abs() / (binade * info.eps)
