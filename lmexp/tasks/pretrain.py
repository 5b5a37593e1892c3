"""`task=pretrain`: predict every token of a stream of documents."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.checks import Count, UserError
from lmexp.tasks.train_job import TrainJob
from lmexp.training.objective import NextToken


@dataclass(frozen=True)
class Pretrain:
    default_tokens: Count

    script: ClassVar = "train"
    headline: ClassVar = "best_val_loss"

    def __call__(self, job: TrainJob) -> dict[str, Any]:
        job.data.expect("text")
        if job.settings.score_samples:
            raise UserError("score_samples needs answers to score, so it works with task=sft only.")
        objective = NextToken(job.settings.z_loss_weight)
        return job.train(job.prepare(), objective, lambda sampler: sampler.steps_for(self.default_tokens))
