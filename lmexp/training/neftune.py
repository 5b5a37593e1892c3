"""NEFTune (Jain et al., 2023): noise on the embeddings while a model is fine-tuned."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.runtime.hardware import upload
from lmexp.runtime.seeds import derive_seed


@contextmanager
def neftune(model: LanguageModel, batch: Batch, alpha: float, seed: int, step: int) -> Iterator[None]:
    """Within the block, embeddings get Uniform(−1, 1)·α/sqrt(L·d), where L is each document's length.

    The noise is seeded by document, so it does not depend on the micro-batch or the process.
    """

    def add_noise(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        noise = torch.empty(embedded.shape)  # on the CPU, whose generator is the same on every machine
        for part, origin in zip(noise.split(batch.lengths), batch.origins, strict=True):
            bound = alpha / math.sqrt(part.numel()) / model.embedding_scale
            generator = torch.Generator().manual_seed(derive_seed(seed, "neftune", step, origin))
            part.uniform_(-bound, bound, generator=generator)
        return embedded + upload(noise.to(embedded.dtype), embedded.device)

    handle = model.embedding.register_forward_hook(add_noise) if alpha else None
    try:
        yield
    finally:
        if handle:
            handle.remove()
