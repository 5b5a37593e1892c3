"""Direct preference optimization (Rafailov et al., 2023).

A pair's loss is −log σ(margin). The margin is β times how much more the chosen answer's log-probability has risen
than the rejected one's, both since the reference: the model that training started from.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.data.micro_batches import rank_micro_batches
from lmexp.data.sampler import evaluation_spans, training_sampler
from lmexp.data.spans import Spans
from lmexp.data.store.corpus import Corpus, Split
from lmexp.models.base import LanguageModel, target_log_probs
from lmexp.runtime import processes
from lmexp.runtime.files import check_format, read_json, write_json
from lmexp.tracking import console
from lmexp.training.objectives.base import Objective
from lmexp.training.trainer import Trainer

REFERENCE_FILE = "reference.json"
FORMAT_VERSION = 1
TIE = 1e-4  # a smaller margin is rounding, and counts as half right
SCORED_AT_ONCE = 512  # documents; the reference is saved at most this often
MOST_SAVES = 20

REFERENCE = "reference"  # the name of each document's log-probability among a batch's values


class DirectPreference(Objective):
    """The reference's log-probabilities are computed before the first step, so no second model stays in memory."""

    unit = "pair"

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def prepare(self, trainer: Trainer, corpus: Corpus, steps: int, folder: Path) -> None:
        settings, file = trainer.settings, folder / REFERENCE_FILE
        assert settings.seq_len
        splits = {"train": corpus.train, "val": corpus.val}
        _read_reference(file, splits)
        sampler = training_sampler(corpus, corpus.kind, settings.batch_size, settings.seq_len, settings.seed)
        needed = {
            "train": Spans.join([sampler.spans(step + 1) for step in range(sampler.steps_to_see_all(steps))]),
            "val": evaluation_spans(corpus.val, settings.seq_len, settings.eval_max_tokens),
        }
        for name, split in splits.items():
            if parts := _missing_parts(needed[name], split):
                for spans in console.track(parts, f"Reference, {name}", len(parts)):
                    score_reference(trainer, split, spans)
                    processes.on_main(lambda: _write_reference(file, splits))

    def count(self, batch: Batch) -> int:
        return len(batch.lengths) // 2

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        loss, accuracy, margin = self._sums(model, hidden, batch)
        return {"objective": loss, "train_accuracy": accuracy, "train_margin": margin}

    def measure(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        loss, accuracy, margin = self._sums(model, hidden, batch)
        return {"val_loss": loss, "val_accuracy": accuracy, "val_margin": margin}

    def _sums(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = answer_log_probs(model, hidden, batch)
        if batch.is_filler:
            return log_probs.sum(), log_probs.sum(), log_probs.sum()
        chosen, rejected = (log_probs - batch.document_values[REFERENCE]).view(-1, 2).unbind(1)
        margins = self.beta * (chosen - rejected)
        is_right = torch.where(margins.abs() < TIE, 0.5, (margins > 0).float())
        return -F.logsigmoid(margins).sum(), is_right.sum(), margins.sum()


def answer_log_probs(model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
    """(documents,) the sum over each one's supervised tokens."""
    assert batch.supervised is not None
    log_probs = target_log_probs(model, hidden, batch)
    by_position = log_probs.new_zeros(len(hidden)).index_copy(0, batch.supervised, log_probs)
    return torch.stack([document.sum() for document in by_position.split(batch.lengths)])


@torch.no_grad()
def score_reference(trainer: Trainer, split: Split, spans: Spans) -> None:
    """Give these documents of the split the log-probabilities that the model assigns to their answers now."""
    hardware, model = trainer.hardware, trainer.model.eval()

    def own_share() -> dict[int, float]:
        scores: dict[int, float] = {}
        for batch in rank_micro_batches(split, spans, trainer.micro_batch_tokens, hardware.sharded):
            with hardware.autocast():
                log_probs = model(batch.to(hardware.device), readout=answer_log_probs)
            if not batch.is_filler:
                scores.update(zip(batch.origins, log_probs.tolist(), strict=True))
        return scores

    own = trainer.retry_on_oom(own_share)
    totals = processes.total(torch.tensor([own.get(start, 0.0) for start in spans.starts.tolist()]))
    _reference(split)[split.offsets.searchsorted(spans.starts)] = totals.numpy()


def _reference(split: Split) -> np.ndarray:
    """NaN for the documents that have not been scored."""
    if REFERENCE not in split.values:
        split.values[REFERENCE] = np.full(len(split), np.nan, dtype=np.float32)
    return split.values[REFERENCE]


def _missing_parts(spans: Spans, split: Split) -> list[Spans]:
    """Each pair that has not been scored yet, once."""
    starts, pairs = np.unique(spans.starts[::2], return_index=True)
    missing = np.sort(pairs[np.isnan(_reference(split)[split.offsets.searchsorted(starts)])])
    count = min(math.ceil(2 * len(missing) / SCORED_AT_ONCE), MOST_SAVES)
    return [spans.select_examples(part) for part in np.array_split(missing, count)] if count else []


def _read_reference(file: Path, splits: dict[str, Split]) -> None:
    """The file has each scored document under its offset in the store."""
    if saved := processes.on_main(lambda: read_json(file) if file.exists() else {}):
        check_format(file, saved.get("format_version"), FORMAT_VERSION)
        for name, split in splits.items():
            documents = split.offsets.searchsorted([int(offset) for offset in saved[name]])
            _reference(split)[documents] = list(saved[name].values())


def _write_reference(file: Path, splits: dict[str, Split]) -> None:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, split in splits.items():
        scored = np.flatnonzero(~np.isnan(_reference(split)))
        content[name] = dict(
            zip(split.offsets[scored].tolist(), _reference(split)[scored].tolist(), strict=True)
        )
    write_json(file, content)
