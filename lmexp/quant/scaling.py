"""The scale for each input channel that a fold is given: AWQ's for int4, SmoothQuant's for int8."""

import torch
from torch import Tensor

from lmexp.kernels.matmul import linear
from lmexp.models.folds import Fold
from lmexp.models.grids import Int4Grid
from lmexp.quant.calibration import InputStatistics

AWQ_EXPONENTS = tuple(step / 10 for step in range(11))
FLOOR = 1e-4  # of the mean, so that a dead channel gets no extreme scale


def awq_scales(weight: Tensor, inputs: InputStatistics, fold: Fold, grid: Int4Grid) -> Tensor:
    """AWQ (Lin et al. 2023): mean|x|^a, with the a that leaves the least error in the layers' outputs.

    That error is Σ (ΔW x)² = tr(ΔW H ΔWᵀ), so it covers all calibration tokens without keeping any.
    """
    magnitude = _floored(fold.shared(inputs.magnitude, "mean"))
    hessian = inputs.hessian()

    def output_error(scales: Tensor) -> float:
        change = grid.nearest(weight * scales).dequantize().div_(scales).sub_(weight)
        return linear(change, hessian).mul_(change).sum().item()

    return min((_centred(magnitude**exponent) for exponent in AWQ_EXPONENTS), key=output_error)


def smoothing_scales(weight: Tensor, inputs: InputStatistics, fold: Fold, strength: float) -> Tensor:
    """SmoothQuant (Xiao et al. 2023): max|x|^α / max|W|^(1 − α) moves the inputs' outliers into the weights."""
    input_peak = _floored(fold.shared(inputs.peak, "amax"))
    weight_peak = _floored(fold.shared(weight.abs().amax(0), "amax"))
    return _centred(input_peak**strength / weight_peak ** (1 - strength))


def _floored(statistic: Tensor) -> Tensor:
    return (statistic / statistic.mean().clamp(min=torch.finfo(statistic.dtype).tiny)).clamp(min=FLOOR)


def _centred(scales: Tensor) -> Tensor:
    """A common factor changes no integer, so take the one that keeps weights and inputs in their range."""
    return scales / scales.log().mean().exp()
