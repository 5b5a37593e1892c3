"""Calibration text that the model writes itself, as in LLM-QAT (Liu et al. 2023)."""

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.inference.decoder import logits_at
from lmexp.inference.fast_steps.choose import choose_fast_step
from lmexp.inference.sampling import draw
from lmexp.models.base import LanguageModel
from lmexp.quant.journal import Journal
from lmexp.runtime.hardware import free_memory_bytes
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console

AT_ONCE = 16  # sequences


def own_text(model: LanguageModel, count: int, length: int, seed: int, journal: Journal) -> Tensor:
    """(count, length) ids. Each row starts with a random token, and goes on by the model's own distribution."""
    parts = []
    starts = range(0, count, AT_ONCE)
    for start in console.track(starts, "Writing calibration text, part", len(starts)):
        name = f"text-{start}"
        if journal.has(name):
            parts.append(journal.read(name, torch.device("cpu"))["tokens"])
            continue
        generator = torch.Generator().manual_seed(derive_seed(seed, "own text", start))
        parts.append(torch.tensor(_write(model, min(AT_ONCE, count - start), length, generator)))
        journal.write(name, {"tokens": parts[-1]})
    return torch.cat(parts)


@torch.inference_mode()
def _write(model: LanguageModel, count: int, length: int, generator: torch.Generator) -> list[list[int]]:
    rows = torch.randint(model.vocab_size, (count, 1), generator=generator).tolist()
    pool = model.new_pool(free_memory_bytes(model.device))
    caches = [pool.allocate(length) for _ in rows]
    fast_step = choose_fast_step(model)
    for _ in range(length - 1):
        batch = Batch.from_documents([row[-1:] for row in rows])
        logits = logits_at(range(count), model, fast_step, batch, caches)
        tokens = draw(logits.float().softmax(1).cpu(), [generator] * count)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            row.append(min(token, model.vocab_size - 1))
    return rows
