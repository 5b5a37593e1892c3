"""Compares a model's predictions with a teacher's, for distillation and to measure quantization error."""

from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel, supervised_rows
from lmexp.models.loss import TEACHER_SLICES, Teacher, logit_slices, summed_kl_


class Agreement(NamedTuple):
    """Sums over the supervised positions."""

    kl: Tensor  # KL(teacher ‖ model)
    same_top1: Tensor
    teacher_cross_entropy: Tensor
    cross_entropy: Tensor


@torch.no_grad()
def teacher_for(model: LanguageModel, batch: Batch, ids: int | None = None) -> Teacher:
    """The model's predictions for the batch, over the first `ids` of its vocabulary or all of it."""
    hidden = supervised_rows(model.hidden_states(batch), batch)
    return lambda rows: model.head_logits(hidden[rows])[:, :ids].float().log_softmax(1)


@torch.no_grad()
def agreement(teacher: Teacher, model: LanguageModel, hidden: Tensor, batch: Batch) -> Agreement:
    assert batch.targets is not None
    hidden = supervised_rows(hidden, batch)
    sums = hidden.new_zeros(len(Agreement._fields), dtype=torch.float32)
    for rows in logit_slices(hidden, TEACHER_SLICES * model.vocab_size):
        log_p = teacher(rows)
        log_q = model.head_logits(hidden[rows]).float().log_softmax(1)[:, : log_p.shape[1]]
        labels = batch.targets[rows, None]
        cross_entropies = -log_p.gather(1, labels).sum(), -log_q.gather(1, labels).sum()
        same_top1 = (log_p.max(1).indices == log_q.max(1).indices).sum()
        kl, _ = summed_kl_(log_p, log_q)
        sums += torch.stack([kl, same_top1.float(), *cross_entropies])
    return Agreement(*sums)
