"""`task=sft`: predict the assistant's turns of whole conversations."""

import itertools
from dataclasses import dataclass
from typing import Any

from lmexp.checks import Count
from lmexp.data.examples import held_out_examples
from lmexp.data.sampler import Sampler
from lmexp.evaluation.held_out_rows import rows_of
from lmexp.evaluation.scorers import load_scorers
from lmexp.evaluation.scoring import Scoring
from lmexp.inference.grammars import Schema
from lmexp.inference.sampling import Sampling
from lmexp.models.sources import Pretrained
from lmexp.runtime import processes
from lmexp.tasks.job import Job
from lmexp.tasks.train.base import TrainingTask
from lmexp.tasks.train.data import TrainingData, prepare_data
from lmexp.tracking import console


@dataclass(frozen=True)
class FineTune(TrainingTask):
    default_epochs: Count
    max_new_tokens: Count

    def check(self, job: Job) -> None:
        super().check(job)
        job.data.expect("chat")
        load_scorers(job.settings.scorers)

    def default_steps(self, sampler: Sampler) -> int:
        return self.default_epochs * sampler.steps_per_epoch

    def run(self, job: Job) -> dict[str, Any]:
        data = prepare_data(job)
        if job.source.path is None:
            console.note(
                "Fine-tuning from random weights. To start from a model, add model=pretrained model.path=…"
            )
        result = self.train(job, data)
        if job.settings.score_samples:
            result = result | processes.on_main(lambda: score_best(job, data, self.max_new_tokens))
        return result


def score_best(
    job: Job, data: TrainingData, max_new_tokens: int, schema: Schema | None = None
) -> dict[str, Any]:
    """For `score_samples`."""
    best = job.engine_of(Pretrained(str(job.run.folder / "best")))
    settings = job.settings
    examples = list(itertools.islice(held_out_examples(data.corpus), settings.score_samples))
    scoring = Scoring(
        max_new_tokens, Sampling(temperature=0), settings.seed, load_scorers(settings.scorers), schema
    )
    return scoring.run(best, examples, rows_of(examples, job.data, best.tokenizer), job.run)
