"""`task=pretrain`: predict every token of a stream of documents."""

from dataclasses import dataclass

from lmexp.checks import Count
from lmexp.data.sampler import Sampler
from lmexp.tasks.job import Job
from lmexp.tasks.train.base import TrainingTask, refuse_keys


@dataclass(frozen=True)
class Pretrain(TrainingTask):
    default_tokens: Count | None  # null under size=scaled

    def check(self, job: Job) -> None:
        super().check(job)
        job.data.expect("text")
        refuse_keys(
            job, "task=pretrain", "score_samples", fix="It needs answers, as task=sft and task=grpo have"
        )

    def default_steps(self, sampler: Sampler) -> int:
        return sampler.steps_for(self.default_tokens or sampler.tokens_per_epoch)
