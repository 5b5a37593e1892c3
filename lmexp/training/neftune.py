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
from lmexp.runtime.seeds import derive_seed, uniform_at


@contextmanager
def neftune(model: LanguageModel, batch: Batch, alpha: float, seed: int, step: int) -> Iterator[None]:
    """Within the block, embeddings get Uniform(−1, 1)·α/sqrt(L·d), where L is each document's length.

    The noise is seeded by document, so it does not depend on the micro-batch or the process.
    """

    def add_noise(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        width = embedded.shape[1]
        bounds = [alpha / math.sqrt(length * width) / model.embedding_scale for length in batch.lengths]
        seeds = [derive_seed(seed, "neftune", step, origin) for origin in batch.origins]
        draw = _from_generators if embedded.is_cpu else _from_counters
        return embedded + draw(batch, bounds, seeds, embedded).to(embedded.dtype)

    handle = model.embedding.register_forward_hook(add_noise) if alpha else None
    try:
        yield
    finally:
        if handle:
            handle.remove()


def _from_generators(batch: Batch, bounds: list[float], seeds: list[int], like: Tensor) -> Tensor:
    noise = torch.empty(like.shape)
    for part, bound, seed in zip(noise.split(batch.lengths), bounds, seeds, strict=True):
        part.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    return noise


def _from_counters(batch: Batch, bounds: list[float], seeds: list[int], like: Tensor) -> Tensor:
    """On an accelerator, which would wait seconds for a CPU's generator. Only two numbers a token go there."""
    lengths, width, device = torch.tensor(batch.lengths), like.shape[1], like.device
    keys = torch.tensor([seed % 2**32 for seed in seeds]).repeat_interleave(lengths)
    first_counters = upload(keys + batch.positions().cpu() * width, device)
    token_bounds = upload(torch.tensor(bounds).repeat_interleave(lengths), device)
    uniform = uniform_at(first_counters[:, None] + torch.arange(width, device=device))
    return (2 * uniform - 1) * token_bounds[:, None]
