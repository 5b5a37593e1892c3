"""`task=dpo`: make chosen answers likelier than rejected ones."""

from dataclasses import dataclass

from lmexp.checks import Count, Positive, UserError
from lmexp.data.sampler import Sampler
from lmexp.tasks.job import Job
from lmexp.tasks.train.base import TrainingTask
from lmexp.tasks.train.data import TrainingData
from lmexp.tracking import console
from lmexp.training.objectives.base import Objective
from lmexp.training.objectives.dpo import DirectPreference


@dataclass(frozen=True)
class Dpo(TrainingTask):
    beta: Positive
    default_epochs: Count

    measuring_keys = ("beta",)  # it scales the margin inside the loss

    def check(self, job: Job) -> None:
        super().check(job)
        job.data.use_pairs()
        if job.config.get("objective"):
            raise UserError("task=dpo has its own objective. Drop objective=.")
        if job.source.path is None:
            console.warn(
                "DPO starts from random weights. To start from a model, add model=pretrained model.path=…"
            )
        for key in "score_samples", "z_loss_weight":
            if getattr(job.settings, key):
                raise UserError(f"task=dpo does not use {key}. Drop it.")

    def objective(self, job: Job, data: TrainingData) -> Objective:
        return DirectPreference(self.beta)

    def default_steps(self, sampler: Sampler) -> int:
        return self.default_epochs * sampler.steps_per_epoch
