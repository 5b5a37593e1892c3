"""`task=pretrain`: predict every token of a stream of documents."""

from dataclasses import dataclass

from lmexp.checks import Count, UserError
from lmexp.data.sampler import Sampler
from lmexp.tasks.job import Job
from lmexp.tasks.train.base import TrainingTask


@dataclass(frozen=True)
class Pretrain(TrainingTask):
    default_tokens: Count | None  # null under size=scaled

    def check(self, job: Job) -> None:
        super().check(job)
        job.data.expect("text")
        if job.settings.score_samples:
            raise UserError("score_samples needs answers to score, so it works with task=sft only.")

    def default_steps(self, sampler: Sampler) -> int:
        return sampler.steps_for(self.default_tokens or sampler.tokens_per_epoch)
