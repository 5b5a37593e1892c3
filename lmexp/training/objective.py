"""What a training step minimizes, and the noise that NEFTune adds on the way."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.runtime.seeds import derive_seed


class Sums(NamedTuple):
    """Over a micro-batch's supervised tokens. The step divides by the count in the whole batch."""

    objective: Tensor  # what is differentiated
    cross_entropy: Tensor
    z: Tensor


class NextToken:
    """Cross-entropy and z-loss."""

    def __init__(self, z_loss_weight: float) -> None:
        self.z_loss_weight = z_loss_weight

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> Sums:
        objective, z = model.summed_loss(hidden, batch, self.z_loss_weight)
        return Sums(objective, (objective - self.z_loss_weight * z).detach(), z.detach())


@contextmanager
def neftune(model: LanguageModel, batch: Batch, alpha: float, seed: int, step: int) -> Iterator[None]:
    """Within the block, embeddings get Uniform(−1, 1)·α/sqrt(L·d), where L is each document's length.

    The noise is seeded by document, so it does not depend on the micro-batch or the process.
    """

    def add_noise(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        noise = torch.empty(embedded.shape)  # on the CPU, whose generator is the same on every machine
        for part, origin in zip(noise.split(batch.lengths), batch.origins, strict=True):
            bound = alpha / math.sqrt(part.numel())
            part.uniform_(
                -bound,
                bound,
                generator=torch.Generator().manual_seed(derive_seed(seed, "neftune", step, origin)),
            )
        return embedded + noise.to(embedded)

    handle = model.embedding.register_forward_hook(add_noise) if alpha else None
    try:
        yield
    finally:
        if handle:
            handle.remove()
