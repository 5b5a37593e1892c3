"""Direct preference optimization (Rafailov et al., 2023).

A pair's loss is −log σ(margin). The margin is β times how much more the chosen answer's log-probability has risen
than the rejected one's, both since the reference: the model that training started from.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.data.batch import Batch, rank_micro_batches
from lmexp.data.sampler import evaluation_spans
from lmexp.data.spans import Spans
from lmexp.data.store.corpus import Corpus, Split
from lmexp.models.base import LanguageModel, target_log_probs
from lmexp.runtime import processes
from lmexp.runtime.files import check_format, read_json, write_json
from lmexp.runtime.hardware import upload
from lmexp.tracking import console
from lmexp.training.objectives.base import Objective

if TYPE_CHECKING:
    from lmexp.training.trainer import Trainer

REFERENCE_FILE = "reference.json"
FORMAT_VERSION = 1
TIE = 1e-4  # a smaller margin is rounding, and counts as half right
SCORED_AT_ONCE = 512  # documents; the reference is saved at most this often
MOST_SAVES = 20

LogProbs = dict[int, float]  # of each document's answer, by where it starts in its store


class DirectPreference(Objective):
    """The reference's log-probabilities are computed before the first step, so no second model stays in memory."""

    unit = "pair"

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self.reference: dict[str, LogProbs] = {"train": {}, "val": {}}

    def prepare(self, trainer: "Trainer", corpus: Corpus, steps: int, folder: Path) -> None:
        file, sampler = folder / REFERENCE_FILE, trainer.sampler
        if saved := processes.on_main(lambda: read_json(file) if file.exists() else {}):
            check_format(file, saved.get("format_version"), FORMAT_VERSION)
            for name in self.reference:
                self.reference[name] = {int(origin): value for origin, value in saved[name].items()}
        needed = {
            "train": Spans.join(
                [sampler.spans(step) for step in range(1, sampler.steps_to_see_all(steps) + 1)]
            ),
            "val": evaluation_spans(corpus.val, sampler.seq_len, trainer.settings.eval_max_tokens),
        }
        for name, split in ("train", corpus.train), ("val", corpus.val):
            parts = _missing_parts(needed[name], self.reference[name])
            for spans in console.track(parts, f"Reference, {name}", len(parts)) if parts else ():
                self.reference[name] |= score_answers(trainer, split, spans)
                processes.on_main(
                    lambda: write_json(file, {"format_version": FORMAT_VERSION, **self.reference})
                )

    def count(self, batch: Batch) -> int:
        return len(batch.lengths) // 2

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        loss, accuracy, margin = self._sums(model, hidden, batch, self.reference["train"])
        return {"objective": loss, "train_accuracy": accuracy, "train_margin": margin}

    def measure(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        loss, accuracy, margin = self._sums(model, hidden, batch, self.reference["val"])
        return {"val_loss": loss, "val_accuracy": accuracy, "val_margin": margin}

    def _sums(
        self, model: LanguageModel, hidden: Tensor, batch: Batch, reference: LogProbs
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = answer_log_probs(model, hidden, batch)
        if batch.is_filler:
            return log_probs.sum(), log_probs.sum(), log_probs.sum()
        before = upload(torch.tensor([reference[origin] for origin in batch.origins]), hidden.device)
        chosen, rejected = (log_probs - before).view(-1, 2).unbind(1)
        margins = self.beta * (chosen - rejected)
        is_right = torch.where(margins.abs() < TIE, 0.5, (margins > 0).float())
        return -F.logsigmoid(margins).sum(), is_right.sum(), margins.sum()


def answer_log_probs(model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
    """(documents,) the sum over each one's supervised tokens."""
    assert batch.supervised is not None
    log_probs = target_log_probs(model, hidden, batch)
    by_position = log_probs.new_zeros(len(hidden)).index_copy(0, batch.supervised, log_probs)
    return torch.stack([document.sum() for document in by_position.split(batch.lengths)])


def _missing_parts(spans: Spans, known: LogProbs) -> list[Spans]:
    """Each pair that is not known yet, once."""
    starts, firsts = np.unique(spans.starts[::2], return_index=True)
    missing = np.sort(firsts[~np.isin(starts, list(known))])
    count = min(-(-2 * len(missing) // SCORED_AT_ONCE), MOST_SAVES)
    return [spans.select_examples(part) for part in np.array_split(missing, count)] if count else []


@torch.no_grad()
def score_answers(trainer: "Trainer", split: Split, spans: Spans) -> LogProbs:
    hardware, model = trainer.hardware, trainer.model.eval()

    def own_share() -> LogProbs:
        scores: LogProbs = {}
        for batch in rank_micro_batches(split, spans, trainer.micro_batch_tokens, hardware.sharded):
            with hardware.autocast():
                log_probs = model(batch.to(hardware.device), readout=answer_log_probs)
            if not batch.is_filler:
                scores.update(zip(batch.origins, log_probs.tolist(), strict=True))
        return scores

    own = trainer.retry_on_oom(own_share)
    origins = spans.starts.tolist()
    totals = processes.total(torch.tensor([own.get(origin, 0.0) for origin in origins]))
    return dict(zip(origins, totals.tolist(), strict=True))
