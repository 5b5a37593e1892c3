"""A plugin that makes one process of a torchrun job fail, as FAULT in its environment says."""

import os
import signal

import torch

from lmexp.models.base import LanguageModel
from lmexp.training import parallel
from lmexp.training.trainer import Trainer

FAULT, step, forward = os.environ["FAULT"], Trainer.step, LanguageModel.forward


parallel.BUCKET_ELEMENTS = 2000  # several, even of a small model


def fail_after_sending(trainer):
    """Once, at the end of a backward pass that has sent some of its gradients."""

    def fail(grad):
        if getattr(trainer.parallel, "_sent", None):
            hook.remove()
            print("Some buckets were sent.", flush=True)
            raise torch.OutOfMemoryError("CUDA out of memory")

    hook = trainer.model.embedding.weight.register_hook(fail)


def faulty_step(self, number, lr):
    self.model.short_of_memory = FAULT == "memory" and number >= 7
    if FAULT == "memory" and number == 3:
        fail_after_sending(self)
    if FAULT == "signal" and number == 7:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(self, number, lr)


def faulty_forward(self, batch, **options):
    if getattr(self, "short_of_memory", False) and len(batch.tokens) > 64:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return forward(self, batch, **options)


if os.environ["RANK"] == "1":
    Trainer.step, LanguageModel.forward = faulty_step, faulty_forward
