"""`task=dpo`: make chosen answers likelier than rejected ones."""

from dataclasses import dataclass

from lmexp.checks import Count, Positive
from lmexp.data.sampler import Sampler
from lmexp.tasks.job import Job
from lmexp.tasks.train.base import TrainingTask, refuse_keys, warn_of_random_weights
from lmexp.tasks.train.data import TrainingData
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
        refuse_keys(job, "task=dpo", "objective", "score_samples", "z_loss_weight")
        warn_of_random_weights(job, "DPO")

    def objective(self, job: Job, data: TrainingData) -> Objective:
        return DirectPreference(self.beta)

    def default_steps(self, sampler: Sampler) -> int:
        return self.default_epochs * sampler.steps_per_epoch
