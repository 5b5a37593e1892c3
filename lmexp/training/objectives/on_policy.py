"""On-policy distillation (Agarwal et al., 2024): the student answers, and learns the teacher at its own tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.data.batch_source import BatchSource
from lmexp.data.micro_batches import cut_batch
from lmexp.data.sampler import Sampler
from lmexp.evaluation.loss import Validation
from lmexp.models.base import LanguageModel, criterion_sums, supervised_rows
from lmexp.models.loss import TEACHER_SLICES, Criterion, Teacher, logit_slices
from lmexp.models.teacher import teacher_for
from lmexp.runtime import processes
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking.metric import Metric
from lmexp.training.objectives.base import Objective
from lmexp.training.rollouts import Answerer, Prompt, batch_of, prompts_in

TEMPERATURE = 1.0  # the loss is the KL of whole answers only if they come from the student's own distribution


class OwnAnswers(BatchSource):
    def __init__(self, sampler: Sampler, answerer: Answerer) -> None:
        self.sampler, self.answerer = sampler, answerer

    def __str__(self) -> str:
        return f"the student's own answers, of up to {self.answerer.max_new_tokens} tokens"

    def batch(self, step: int, model: LanguageModel) -> Batch:
        prompts = prompts_in(self.sampler.batch(step), "text" if self.sampler.is_stream else "chat")
        seed = derive_seed(self.sampler.seed, "answers", step)
        return batch_of(self.answerer.answer(model, prompts, 1, TEMPERATURE, seed))


class ReverseKl(Objective):
    """KL(student ‖ teacher) at each token of the student's answers, over the first `ids` of both vocabularies."""

    metric = Metric("val_kl", higher_is_better=False)
    unit = "sampled token"

    def __init__(self, target: LanguageModel, ids: int, answerer: Answerer, held_out: list[Prompt]) -> None:
        self.target = target.eval().requires_grad_(False)
        self.ids, self.answerer, self.held_out = ids, answerer, held_out

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        apply = partial(_reverse_kl_, teacher_for(self.target, batch, self.ids))
        kl, _ = criterion_sums(model, hidden, batch, Criterion(apply, sums=2, copies=TEACHER_SLICES))
        return {"objective": kl}

    @torch.no_grad()
    def validate(self, model: LanguageModel, validation: Validation) -> dict[str, Any]:
        """On answers to held-out prompts, sampled with the same random numbers in every run and at every step."""
        hardware = validation.hardware
        whole = batch_of(self.answerer.answer(model, self.held_out, 1, TEMPERATURE, seed=0))
        self.answerer.release()
        sums = torch.zeros(2)
        for batch in cut_batch(whole, validation.micro_batch_tokens):
            with hardware.autocast():
                sums += model(batch.to(hardware.device), readout=self._sums).cpu()
        kl, same_top1 = (processes.total(sums) / whole.num_targets).tolist()
        length = whole.num_targets / len(self.held_out)
        return {"val_kl": kl, "val_top1_agreement": same_top1, "val_answer_length": length}

    def _sums(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
        teacher, hidden = teacher_for(self.target, batch, self.ids), supervised_rows(hidden, batch)
        slices = logit_slices(hidden, TEACHER_SLICES * model.vocab_size)
        sums = [_reverse_kl_(teacher, model.head_logits(hidden[rows]).float(), rows) for rows in slices]
        return torch.stack(sums).sum(0)


def _reverse_kl_(teacher: Teacher, logits: Tensor, rows: slice) -> Tensor:
    """Σ KL(q ‖ p), and how often both have the same likeliest token. The gradient is q·(log q − log p − KL)."""
    log_p = teacher(rows)
    ids = log_p.shape[1]
    log_q = logits[:, :ids].log_softmax(1)
    same_top1 = (log_p.argmax(1) == log_q.argmax(1)).sum()
    log_ratio = log_p.neg_().add_(log_q)
    q = log_q.exp_()
    kl = (q * log_ratio).sum(1)
    logits[:, :ids] = log_ratio.sub_(kl[:, None]).mul_(q)
    logits[:, ids:] = 0
    return torch.stack([kl.sum(), same_top1.float()])
