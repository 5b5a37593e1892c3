"""Trainers on small data, and the gradient of one step."""

import copy

import torch

from lmexp import Batch, BatchSource
from lmexp.data.sampler import Sampler
from lmexp.runtime.hardware import Hardware
from lmexp.training.objectives.base import NextToken
from lmexp.training.settings import Settings
from lmexp.training.trainer import Trainer


class Fixed(BatchSource):
    def __init__(self, **fields):
        sequences = [torch.randint(64, (length,)).tolist() for length in (30, 5, 12, 21)]
        sequences[1][:3] = sequences[0][:3]
        self.whole = Batch.from_sequences(sequences, [9, 2, 1, 20], **fields)

    def batch(self, step, model):
        return self.whole


def trainer_for(model, corpus, optimizer=torch.optim.SGD, batch_size=7, hardware=None, **settings):
    sampler = Sampler(corpus.train, corpus.kind, batch_size, 64, seed=0)
    hardware = Hardware(**{"tier": "cpu"} | (hardware or {}))
    return Trainer(
        copy.deepcopy(model),
        optimizer,
        NextToken(0.0),
        sampler,
        Settings(**{"grad_clip": 0, "seq_len": 64} | settings),
        hardware,
    )


def flat(model):
    return torch.cat([param.detach().flatten().float().cpu() for param in model.parameters()])


def step_gradient(model, corpus, step=1, **options):
    """With SGD at a rate of 1, the weights change by the gradient."""
    trainer = trainer_for(model, corpus, **options)
    return trainer.step(step, lr=1.0)["train_loss"], flat(model) - flat(trainer.model)
