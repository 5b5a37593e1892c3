"""A small model's micro-batch as two halves, which go through it side by side on a CPU."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.models.llama import Llama
from lmexp.models.xonelm import XoneLM
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.threads import POOL_THREADS, side_by_side
from lmexp.training.objectives.base import NextToken, Objective
from lmexp.training.settings import Settings

# A larger model's products are worth sharing, and its gradients not worth copying.
MOST_PARAMETERS = 16_000_000
# Gives the loss to differentiate, and sums to log.
Forward = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]


def suits_halves(model: LanguageModel, objective: Objective, settings: Settings, hardware: Hardware) -> bool:
    """Only code that is known to keep no state in a pass, and to draw no random numbers."""
    return (
        hardware.device.type == "cpu"
        and hardware.precision == "fp32"
        and torch.get_num_threads() >= POOL_THREADS
        and processes.count() == 1
        and type(model) in (Llama, XoneLM)
        and type(objective) is NextToken
        and model.num_parameters() <= MOST_PARAMETERS
        and not (model.adapter_base or settings.neftune_alpha or settings.compile is True)
        and not any(block.dropout for block in model.blocks)
    )


def run_side_by_side(
    model: LanguageModel, forward: Forward, batches: Sequence[Batch]
) -> Iterator[dict[str, Tensor]]:
    """Gives each batch's sums. Gradients are added in the batches' order, whichever thread finishes first."""
    params = [param for param in model.parameters() if param.requires_grad]

    def differentiate(batch: Batch) -> tuple[Sequence[Tensor | None], dict[str, Tensor]]:
        scaled, losses = forward(batch)
        return torch.autograd.grad(scaled, params, allow_unused=True), losses

    for grads, losses in side_by_side(differentiate, batches):
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                param.grad = grad.contiguous() if param.grad is None else param.grad + grad
        yield losses
